"""A request while it runs, and the completion that it becomes."""

import itertools
import secrets
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from qsample.bundle import Manifest
from qsample.errors import ParameterError
from qsample.params import SamplingParams, check_int, check_list, with_defaults

if TYPE_CHECKING:
    from qsample.runtime.beams import Search
    from qsample.runtime.constraints import Constraints


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # generated tokens only; the one that stopped the request is among them
    finish_reason: str  # "stop", "length", "cancelled" or "error"
    seed: int
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # for each token, the likeliest ids, best first
    error: str | None = None
    truncated: bool = False  # without control flow: a token was drawn from the top max_top_k, not from all allowed
    drafted: int = field(default=0, compare=False)  # with speculation: tokens that were guessed,
    accepted: int = field(default=0, compare=False)  # and how many of the guesses were right


@dataclass(eq=False)
class Request:
    tokens: list[int]  # prompt, then output
    prompt_length: int
    params: SamplingParams  # with the checkpoint's defaults filled in
    seed: int
    stop_ids: frozenset[int]
    max_length: int
    arrival: int = field(default_factory=itertools.count().__next__)
    fed: int = 0  # how many of `tokens` the graph has seen
    leader: "Request | None" = None  # a request with much of the same prompt, whose cache this one waits for
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    truncated: bool = False
    constraints: "Constraints | None" = None
    search: "Search | None" = None  # the beam search that it asked for, or is a beam of
    paused: bool = False  # a beam with no sequence of its own yet
    drafted: int = 0
    accepted: int = 0

    @property
    def pending(self) -> int:
        return 0 if self.finish_reason or self.leader or self.paused else len(self.tokens) - self.fed

    @property
    def in_prompt(self) -> bool:
        return not (self.finish_reason or self.paused) and self.fed < self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def completion(self, text: str) -> Completion:
        wanted = self.params.logprobs
        return Completion(
            text,
            self.tokens[self.prompt_length :],
            str(self.finish_reason),
            self.seed,
            None if wanted is None else self.logprobs,
            self.top_logprobs if wanted else None,
            self.error,
            self.truncated,
            self.drafted,
            self.accepted,
        )


def check_ids(name: str, ids: Any, vocab_size: int) -> list[int]:
    ids = check_list(name, ids.tolist() if hasattr(ids, "tolist") else ids, 1 << 24)
    for token in ids:
        if not (type(token) is int and 0 <= token < vocab_size):
            check_int(f"a token id in {name}", token, -(2**63), 2**63)
            if not 0 <= token < vocab_size:
                raise ParameterError(f"token id {token} in {name} is outside the vocabulary (0 to {vocab_size - 1})")
    return [int(token) for token in ids]


def make_requests(prompt: Sequence[int], params: SamplingParams, manifest: Manifest) -> list[Request]:
    """The `params.n` requests for checked prompt ids. Sample i has the seed `params.seed + i`."""
    if not isinstance(params, SamplingParams):
        raise ParameterError(f"params must be a SamplingParams, got {type(params).__name__}")
    params = with_defaults(params, manifest.generation.defaults)
    if len(prompt) >= manifest.max_context:
        raise ParameterError(
            f"the prompt has {len(prompt)} tokens, and prompt and output together must fit in the context of "
            f"{manifest.max_context}. Shorten it, or export with a larger --max-context."
        )
    if len(prompt) + (params.min_tokens or 0) > manifest.max_context:
        raise ParameterError(f"min_tokens ({params.min_tokens}) does not fit in the context of {manifest.max_context}")
    stop_ids = check_ids("stop_token_ids", params.stop_token_ids or (), manifest.vocab_size)
    check_ids("logit_bias", list(params.logit_bias or ()), manifest.vocab_size)
    if (limit := manifest.options.max_top_k) < (params.top_k or 0) < manifest.num_valid:
        warnings.warn(f"top_k {params.top_k} is clipped to {limit}, this bundle's --max-top-k", stacklevel=5)

    if not params.ignore_eos:
        stop_ids += manifest.generation.eos_token_ids
    lists = {"logit_bias_ids": params.logit_bias or (), "stop_token_ids": set(stop_ids) if params.min_tokens else ()}
    for port in manifest.signature.inputs:
        if isinstance(size := port.shape[1], int) and len(lists.get(port.name, ())) > size:
            raise ParameterError(f"this static bundle takes at most {size} {port.name}, got {len(lists[port.name])}")
    max_length = min(manifest.max_context, len(prompt) + (params.max_tokens or manifest.max_context))
    # A fresh seed stays below 2^53, so that it survives a JSON parser that has only doubles.
    seed = secrets.randbits(52) if params.seed is None else params.seed
    seeds = [seed, *((seed + i) % 2**64 for i in range(1, params.n))]
    return [Request(list(prompt), len(prompt), params, each, frozenset(stop_ids), max_length) for each in seeds]

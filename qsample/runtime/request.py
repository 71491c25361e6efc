"""A request while it runs, and the completion that it becomes."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qsample.bundle import Manifest
from qsample.errors import ParameterError, QsampleError
from qsample.params import SamplingParams, check_extra, check_int, check_list, check_ports, in_use, with_defaults
from qsample.runtime.breakers import Breakers
from qsample.runtime.callers import Caller
from qsample.runtime.constraints import Constraints
from qsample.runtime.images import NO_IMAGES, Images
from qsample.runtime.seeds import fresh_seed, sample_seed
from qsample.text.reply import Piece


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # generated tokens only; the one that stopped the request is among them
    finish_reason: str  # "stop", "length", "tool_calls", "cancelled" or "error"
    seed: int
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # for each token, the likeliest ids, best first
    error: str | None = None
    truncated: bool = False  # whether an old, truncating bundle drew a token from its top max_top_k alone
    drafted: int = field(default=0, compare=False)  # how many tokens speculation drafted
    accepted: int = field(default=0, compare=False)  # how many of those drafts were accepted
    reasoning: str | None = None  # what a chat model thought before its reply
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as an assistant's message holds them
    prompt_logprobs: list[float | None] | None = None  # None for the first token
    prompt_top_logprobs: list[dict[int, float] | None] | None = None


class Score(NamedTuple):
    """The log-probability of a prompt token given those before it, and the likeliest alternatives."""

    logprob: float
    top: dict[int, float]


class Window(NamedTuple):
    """One window of audio for a speech model: its spectrogram, and the settings to decode it with."""

    features: np.ndarray
    inputs: dict[str, int]  # the graph inputs that choose the task, the language and timestamps


@dataclass(eq=False)
class Request:
    tokens: list[int]  # prompt, then output
    prompt_length: int
    params: SamplingParams  # with the checkpoint's defaults filled in
    seed: int
    stop_ids: frozenset[int]
    max_length: int
    arrival: int = field(default_factory=itertools.count().__next__)
    caller: Caller = Caller()  # noqa: RUF009 (unless they are given their own, all requests have this one)
    conversation: Sequence[bytes] = ()  # a copy of `ChatPrompt.conversation`
    fed: int = 0  # how many of `tokens` the graph has seen
    evicted_at: int = 0  # how many tokens it had when it last lost its cache
    in_flight: int = 0  # how many tokens past `fed` are in a run whose outputs have yet to be read
    leader: "Request | None" = None  # a request with much of the same prompt, whose cache this one waits for
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # for each prompt token but the first, if they were asked for
    reused: int = 0  # tokens of the prompt that came from another request's cache
    inherited: int = 0  # how many positions the request that it reused had written in that cache
    finish_reason: str | None = None
    failure: QsampleError | None = None
    truncated: bool = False
    constraints: Constraints | None = None
    breakers: Breakers | None = None  # DRY's
    searched: int = 0  # how many of `tokens` have been searched for a breaker of several tokens
    dry_start: int = 0  # the position after the latest that was found
    is_beam: bool = False  # the engine only records its log-probabilities, and a `Search` chooses its tokens
    paused: bool = False  # it keeps its slot, and is not run
    drafted: int = 0
    accepted: int = 0
    window: Window | None = None
    no_speech_prob: float = 0.0
    images: Images = NO_IMAGES

    @property
    def pending(self) -> int:
        return 0 if self.is_held or self.awaits_images else len(self.tokens) - self.fed

    @property
    def is_held(self) -> bool:
        return bool(self.finish_reason or self.leader or self.paused or self.in_flight or self.has_reported)

    @property
    def awaits_images(self) -> bool:
        return (
            self.images is not NO_IMAGES
            and self.fed < self.prompt_length
            and bool(self.images.next_to_encode(self.fed))
        )

    def chunk(self, room: int) -> int:
        """How many tokens it brings to a step that has this much room."""
        return self.images.chunk(self.fed, min(self.pending, room))

    @property
    def has_reported(self) -> bool:
        """Whether it is a beam that has given its next tokens, and waits for its search to choose among them."""
        return self.is_beam and len(self.top_logprobs) > self.generated

    @property
    def long_breakers(self) -> Breakers | None:
        """DRY's breakers, if one of them may take several tokens. The host must then see each token."""
        return self.breakers if self.breakers is not None and self.breakers.spans_tokens else None

    @property
    def reach(self) -> int:
        return max(self.fed + self.in_flight, self.inherited)

    @property
    def in_prompt(self) -> bool:
        return not (self.finish_reason or self.paused or self.has_reported) and self.fed < self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def room(self) -> int:
        """How many more tokens the request may generate."""
        return self.max_length - len(self.tokens)

    @property
    def error(self) -> str | None:
        return None if self.failure is None else str(self.failure)

    @property
    def lacks_scores(self) -> bool:
        return self.params.prompt_logprobs is not None and len(self.scores) < self.prompt_length - 1

    def fail(self, failure: QsampleError) -> None:
        self.finish_reason, self.failure = "error", failure

    def lose_cache(self) -> None:
        """It keeps its output, and is fed all its tokens again when it next runs."""
        self.fed, self.inherited, self.evicted_at = 0, 0, len(self.tokens)
        if self.lacks_scores:
            self.scores = []

    def evict(self) -> None:
        """Mark the request as having lost its slot."""
        self.lose_cache()
        self.leader = None
        if self.is_beam:  # a beam reports its next tokens again
            del self.top_logprobs[self.generated :]

    def append(self, token: int) -> None:
        if self.max_length > self.prompt_length:  # otherwise it ran only to have its prompt scored
            self.tokens.append(token)
        if self.generated and token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def completion(self, output: Piece) -> Completion:
        wanted, of_prompt = self.params.logprobs, self.params.prompt_logprobs
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.loads(call.arguments)},
            }
            for call in output.calls
        ]
        return Completion(
            output.text,
            self.tokens[self.prompt_length :],
            str(self.finish_reason),
            self.seed,
            None if wanted is None else self.logprobs,
            self.top_logprobs if wanted else None,
            self.error,
            self.truncated,
            self.drafted,
            self.accepted,
            output.reasoning or None,
            calls,
            None if of_prompt is None else [None, *(score.logprob for score in self.scores)],
            [None, *(score.top for score in self.scores)] if of_prompt else None,
        )


def check_ids(name: str, ids: Any, vocab_size: int, *, field: str | None = None) -> list[int]:
    field = field or name
    ids = check_list(name, ids.tolist() if hasattr(ids, "tolist") else ids, 1 << 24, field=field)
    for token in ids:
        if not (type(token) is int and 0 <= token < vocab_size):
            check_int(f"a token id in {name}", token, -(2**63), 2**63, field=field)
            if not 0 <= token < vocab_size:
                raise ParameterError(
                    f"token id {token} in {name} is outside the vocabulary (0 to {vocab_size - 1})", field=field
                )
    return [int(token) for token in ids]


def make_requests(prompt: Sequence[int], params: SamplingParams, manifest: Manifest) -> list[Request]:
    """Make the `params.n` requests for a prompt whose ids have already been checked."""
    if not isinstance(params, SamplingParams):
        raise ParameterError(f"params must be a SamplingParams, got {type(params).__name__}", field="params")
    params = with_defaults(params, manifest.generation.defaults)
    check_ports(params, {port.name for port in manifest.signature.inputs})
    check_extra(params, manifest.processing.settings)
    _check_windows(params, manifest)
    if params.num_beams > 1 and manifest.processing.own:
        message = "num_beams cannot be combined with this bundle's processors: beam search ranks raw log-probabilities"
        raise ParameterError(message, field="num_beams")
    check_room(len(prompt), manifest.max_context)
    if len(prompt) + (params.min_tokens or 0) > manifest.max_context:
        message = f"min_tokens ({params.min_tokens}) does not fit in the context of {manifest.max_context}"
        raise ParameterError(message, field="min_tokens", code="context_length_exceeded")
    stop_ids = set(check_ids("stop_token_ids", params.stop_token_ids or (), manifest.vocab_size))
    if not params.ignore_eos:
        stop_ids.update(manifest.generation.eos_token_ids)
    bias_ids = check_ids("logit_bias", list(params.logit_bias or ()), manifest.vocab_size)
    _check_fits_port(manifest, "logit_bias_ids", len(bias_ids), field="logit_bias")
    if params.min_tokens:  # only then does the graph need them
        _check_fits_port(manifest, "stop_token_ids", len(stop_ids), field="stop_token_ids")
    max_top_k = manifest.options.max_top_k
    if max_top_k < (params.top_k or 0) < manifest.num_valid:
        message = (
            f"top_k must be at most {max_top_k} for this model, got {params.top_k}. Set it lower or to 0, or export "
            "with a larger --max-top-k."
        )
        raise ParameterError(message, field="top_k")

    max_length = min(manifest.max_context, len(prompt) + (params.max_tokens or manifest.max_context))
    first_seed = fresh_seed() if params.seed is None else params.seed
    seeds = [sample_seed(first_seed, index) for index in range(params.n)]
    return [Request(list(prompt), len(prompt), params, seed, frozenset(stop_ids), max_length) for seed in seeds]


def check_room(prompt_length: int, context: int) -> None:
    if prompt_length >= context:
        message = (
            f"the prompt has {prompt_length} tokens, and prompt and output together must fit in the context of "
            f"{context}. Shorten it, or use a larger --max-context."
        )
        raise ParameterError(message, field="prompt", code="context_length_exceeded")


def _check_windows(params: SamplingParams, manifest: Manifest) -> None:
    """Refuse to look further back than a sampler that has no context of its own remembers."""
    most = manifest.processing.remembered
    for processor, name in (("repeat_last_n", "repeat_last_n"), ("dry", "dry_penalty_last_n")):
        if most < min(getattr(params, name) or 0, manifest.max_context) and processor in in_use(params):
            message = f"{name} must be at most {most}, the tokens that this bundle's sampler remembers"
            raise ParameterError(message, field=name)


def _check_fits_port(manifest: Manifest, name: str, count: int, field: str) -> None:
    width = next((port.shape[1] for port in manifest.signature.inputs if port.name == name), None)
    if isinstance(width, int) and count > width:
        raise ParameterError(f"this static bundle takes at most {width} {name}, got {count}", field=field)

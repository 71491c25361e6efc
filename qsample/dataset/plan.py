"""What a dataset's rows are: sample i is a function of the model, the parameters, the prompts and i alone."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from qsample.bundle import PORTABLE, TOKENIZER, Bundle
from qsample.dataset.prompts import Prompt
from qsample.errors import ParameterError, QsampleError
from qsample.params import SamplingParams, check_int, with_defaults
from qsample.runtime.request import check_ids, make_requests
from qsample.runtime.tokenizer import Tokenizer

# Stated outright, so that no default of the checkpoint's own applies.
NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
}
MAX_SEED = 2**62  # so that every sample's seed fits the int64 column
Settings = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    params: SamplingParams  # of sample 0
    prompts: Sequence[list[int]]  # taken in turn; none to start every sample from BOS
    settings: Settings  # everything that decides the rows

    def sample(self, index: int) -> tuple[list[int], SamplingParams]:
        prompt = self.prompts[index % len(self.prompts)] if self.prompts else []
        return prompt, replace(self.params, seed=(self.params.seed or 0) + index)


def make_plan(bundle: Bundle, params: SamplingParams, prompts: Sequence[Prompt], chat: bool) -> Plan:
    manifest, params = bundle.manifest, with_defaults(params, NEUTRAL)
    check_int("seed", params.seed, 0, MAX_SEED)
    if not manifest.options.control_flow and not 0 < (params.top_k or 0) <= manifest.options.max_top_k:
        raise QsampleError(
            f"{bundle.path} was exported with --no-control-flow, so it would clip the distribution's tail"
        )
    if not prompts and manifest.generation.bos_token_id is None:
        raise QsampleError("this model has no BOS token to start from: give it prompts with --input")
    make_requests([0], params, manifest)  # refuses what the bundle cannot do, before any folder is made

    tokenizer = Tokenizer(bundle) if prompts and TOKENIZER in manifest.files else None
    encoded, digest = [], xxhash.xxh3_128()
    for where, value in prompts:
        try:
            encoded.append(check_ids("the prompt", _encode(value, tokenizer, chat), manifest.vocab_size))
            make_requests(encoded[-1], params, manifest)
        except QsampleError as error:
            raise QsampleError(f"{where}: {error}") from error
        digest.update(str(encoded[-1]).encode())
    if (room := manifest.max_context - max(map(len, encoded), default=1)) < (params.max_tokens or 0):
        warnings.warn(f"the context of {manifest.max_context} ends some samples after {room} tokens", stacklevel=2)

    unset = asdict(SamplingParams())
    stated = {name: value for name, value in asdict(params).items() if value != unset[name]}
    given = {"prompts": f"{len(encoded)}, with the checksum {digest.hexdigest()}"} if encoded else {}
    return Plan(params, encoded, describe_model(bundle) | stated | given)


def describe_model(bundle: Bundle) -> Settings:
    manifest, source = bundle.manifest, bundle.manifest.source
    assert source is not None
    found: Settings = {"model": source.model, "revision": source.revision}
    if source.revision is None:  # a folder: its path is private and may change, and only its weights identify it
        graph, *weights = manifest.graphs[PORTABLE]
        digest = xxhash.xxh3_64_hexdigest(
            " ".join(manifest.files[name].xxh3_128 for name in weights or [graph]).encode()
        )
        found = {"model": Path(source.model).name, "revision": f"weights {digest}"}
    options = {
        name: getattr(manifest.options, name) for name in ("dtype", "quantize", "calibration", "coarse_head", "tune")
    }
    return found | options | {"max_top_k": manifest.options.max_top_k, "max_context": manifest.max_context}


def _encode(value: Any, tokenizer: Tokenizer | None, chat: bool) -> Any:
    if isinstance(value, list) and not isinstance(value[0], dict):
        return value
    if tokenizer is None:
        raise ParameterError("this model came without a tokenizer, so it takes token ids only")
    if isinstance(value, str) and not chat:
        return tokenizer.encode(value)
    return tokenizer.encode_chat([{"role": "user", "content": value}] if isinstance(value, str) else value)

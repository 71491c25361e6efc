"""What a dataset's rows are: sample i is a function of the model, the parameters, the prompts and i alone."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from qsample.bundle import Bundle, Manifest
from qsample.errors import QsampleError
from qsample.options import identity
from qsample.params import NEUTRAL_DEFAULTS, SamplingParams, check_int, with_defaults
from qsample.runtime.preparation import Preparation
from qsample.runtime.request import make_requests
from qsample.text.prompts import Prompt
from qsample.text.turn import ChatPrompt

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


def make_plan(
    bundle: Bundle, params: SamplingParams, prompts: Sequence[Prompt], chat: bool, template_kwargs: Any = None
) -> Plan:
    manifest, params = bundle.manifest, with_defaults(params, NEUTRAL_DEFAULTS)
    check_int("seed", params.seed, 0, MAX_SEED)
    if not manifest.options.control_flow and not 0 < (params.top_k or 0) <= manifest.options.max_top_k:
        raise QsampleError(
            f"{bundle.path} was exported with --no-control-flow, so it would clip the distribution's tail"
        )
    if not prompts and manifest.generation.bos_token_id is None:
        raise QsampleError("this model has no BOS token to start from: give it prompts with --input")
    make_requests([0], params, manifest)  # refuses what the bundle cannot do, before any folder is made

    preparation = Preparation(bundle)
    encoded, digest = [], xxhash.xxh3_128()
    for where, value, _ in prompts:
        try:
            if not value:
                raise QsampleError("a prompt must not be empty")
            ids = preparation.encode_record(value, as_message=chat, template_kwargs=template_kwargs)
            encoded.append(ChatPrompt(ids) if isinstance(ids, ChatPrompt) else ids)  # a row keeps its reasoning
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
        checksums = " ".join(_checksums_of_weights(rank.manifest) for rank in bundle.ranks)
        digest = xxhash.xxh3_64_hexdigest(checksums.encode())
        found = {"model": Path(source.model).name, "revision": f"weights {digest}"}
    return found | identity(manifest.options)


def _checksums_of_weights(manifest: Manifest) -> str:
    graph, *weights = next(iter(manifest.graphs.values()))
    return " ".join(manifest.files[name].xxh3_128 for name in weights or [graph])

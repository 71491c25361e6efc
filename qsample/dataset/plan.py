"""The plan of a dataset's rows: sample i is a function of the model, the parameters, the prompts and i alone."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from qsample.backends.caching import Caching
from qsample.bundle import Bundle, Manifest
from qsample.bundle.earlier_formats import truncates, with_retired_options
from qsample.bundle.manifest import PROCESSORS
from qsample.dataset.earlier_formats import scatters_seeds, with_clipped_top_k
from qsample.dataset.folder import UNRECORDED_CACHE, Settings, Stored
from qsample.errors import QsampleError, at
from qsample.options import identity
from qsample.params import (
    NEUTRAL_BUILT_IN,
    NEUTRAL_DEFAULTS,
    PARAMETERS,
    SamplingParams,
    check_int,
    grammar_field,
    updated,
    with_defaults,
)
from qsample.params.merging import NEUTRAL_RULES
from qsample.runtime.preparation import Preparation
from qsample.runtime.request import make_requests
from qsample.runtime.seeds import fresh_seed, sample_seed, scattered
from qsample.text.prompts import Record
from qsample.text.turn import ChatPrompt

MAX_SEED = 2**62  # so that every sample's seed fits the int64 column
_NOT_IN_A_ROW = ("logprobs", "prompt_logprobs", "num_beams", "adapter")


class Start(NamedTuple):
    """The prompt and parameters that a row starts from: one of that prompt's `n` samples."""

    prompt_index: int
    prompt: list[int]  # empty to start from BOS
    params: SamplingParams  # with a seed only if the prompt's record gives one
    number: int = 0  # from 0 to n - 1


@dataclass(frozen=True)
class Plan:
    starts: Sequence[Start]  # the rows take these in turn
    first_seed: int  # the seed of row 0. Later rows count up from it
    settings: Settings  # everything that decides the rows

    def start(self, index: int) -> Start:
        return self.starts[index % len(self.starts)]

    def sample(self, index: int) -> tuple[list[int], SamplingParams]:
        _, prompt, params, number = self.start(index)
        if params.seed is None:
            return prompt, replace(params, seed=self.first_seed + index, n=1)
        earlier_rounds = index // len(self.starts)
        return prompt, replace(params, seed=sample_seed(params.seed, earlier_rounds * params.n + number), n=1)


class Templating(NamedTuple):
    is_chat: bool  # whether a prompt that is text is a user's message
    source: str | None  # a chat template that replaces the bundle's
    variables: Any


def make_plan(
    bundle: Bundle, params: SamplingParams, records: Sequence[Record], templating: Templating, begun: Stored
) -> Plan:
    """Plan the rows, and refuse what the bundle cannot do before any folder is made. `begun` is from the folder."""
    manifest = bundle.manifest
    seed = begun.settings.get("seed", fresh_seed()) if params.seed is None else params.seed
    seed = check_int("seed", seed, 0, MAX_SEED)
    params = with_defaults(replace(params, seed=seed), NEUTRAL_DEFAULTS)
    unset = asdict(SamplingParams())
    settings = describe_model(bundle) | {name: value for name, value in asdict(params).items() if value != unset[name]}

    params = with_clipped_top_k(
        with_defaults(replace(params, seed=None), NEUTRAL_RULES | NEUTRAL_BUILT_IN), manifest, begun.format_version
    )
    _check([0], params, bundle)
    if records:
        starts, digest = _starts(bundle, params, records, templating)
        settings["prompts"] = f"{len(records)}, with the checksum {digest}"
    elif manifest.generation.bos_token_id is None:
        raise QsampleError("this model has no BOS token to start from: give it prompts with --input")
    else:
        starts = [Start(0, [], params)]
    rooms = ((manifest.max_context - max(1, len(each.prompt)), each.params.max_tokens or 0) for each in starts)
    if room := min((room for room, wanted in rooms if room < wanted), default=0):
        warnings.warn(f"the context of {manifest.max_context} ends some samples after {room} tokens", stacklevel=2)
    first_seed = scattered(seed) if seed and scatters_seeds(begun.format_version) else seed
    return Plan(starts, first_seed, settings)


def _starts(
    bundle: Bundle, base: SamplingParams, records: Sequence[Record], templating: Templating
) -> tuple[list[Start], str]:
    """The start of each prompt's samples, and a checksum of the prompts and their own parameters."""
    preparation, starts, digest = Preparation(bundle, templating.source), [], xxhash.xxh3_128()
    for index, (where, value, own) in enumerate(records):
        with at(where):
            if not value:
                raise QsampleError("a prompt must not be empty")
            for name in _NOT_IN_A_ROW:
                if not PARAMETERS[name].is_neutral(own.get(name)):
                    raise QsampleError(f"a dataset does not take {name}. Name the columns to take with --parameters.")
            ids = preparation.encode_record(value, templating.is_chat, templating.variables)
            params = updated(base, own) if own else base
            if isinstance(ids, ChatPrompt) and ids.pictures:
                raise QsampleError("a dataset does not take images")
            if isinstance(ids, ChatPrompt) and grammar_field(params) is None:  # only a text with a grammar is parted
                ids = ChatPrompt(ids, replace(ids.turn, is_one_text=True))
            _check(ids, params, bundle)
            if own and (failure := preparation.jobs(ids, replace(params, n=1), slots=1)[0].request.failure):
                raise failure  # or the job would stop when it came to this record
        changed = {name: getattr(params, name) for name in sorted(own) if getattr(params, name) != getattr(base, name)}
        digest.update(f"{ids}{changed or ''}".encode())
        starts += [Start(index, ids, params, number) for number in range(params.n)]
    return starts, digest.hexdigest()


def _check(prompt: list[int], params: SamplingParams, bundle: Bundle) -> None:
    if truncates(bundle.manifest) and not 0 < (params.top_k or 0) <= bundle.manifest.options.max_top_k:
        raise QsampleError(
            f"{bundle.path} was exported with --no-control-flow by an earlier release, so it would clip the "
            "distribution's tail. Export it again."
        )
    if params.seed is not None:
        check_int("seed", params.seed, -MAX_SEED, MAX_SEED)
    make_requests(prompt, params, bundle.manifest)


def cache_to_resume(asked: Caching, manifest: Manifest, begun: Settings) -> Caching:
    """A dataset goes on with the context and the type of cache that it was begun with, whatever the defaults."""
    if not begun or manifest.program is None:
        return asked
    context = begun.get("max_context")
    fits = isinstance(context, int) and context <= manifest.program.longest_context
    cache_type = asked.kv_cache or begun.get("kv_cache", UNRECORDED_CACHE)
    return asked._replace(max_context=asked.max_context or (context if fits else None), kv_cache=cache_type).check()


def describe_model(bundle: Bundle) -> Settings:
    manifest, source = bundle.manifest, bundle.manifest.source
    assert source is not None
    found: Settings = {"model": source.model, "revision": source.revision}
    # A folder's path is private and may change, and an adapter may be given any base. Only the weights identify those.
    if source.revision is None or source.base:
        checksums = " ".join(_checksums_of_weights(rank.manifest) for rank in bundle.ranks)
        digest = xxhash.xxh3_64_hexdigest(checksums.encode())
        found = {"model": Path(source.model).name, "revision": f"weights {digest}"}
    found |= with_retired_options(identity(manifest.options), manifest) | {"max_context": manifest.max_context}
    if weights := manifest.weights:
        found["weights"] = f"{weights.scheme}: {weights.kept} matrices kept, {weights.rounded} rounded"
    if manifest.program and manifest.program.kv_cache != UNRECORDED_CACHE:
        found["kv_cache"] = manifest.program.kv_cache
    if manifest.processing.own:
        last = bundle.ranks[-1].manifest
        found["processors"] = f"{', '.join(manifest.processing.own)} {last.files[last.graphs[PROCESSORS][0]].xxh3_128}"
        found["processor_settings"] = manifest.processing.settings
    return found


def _checksums_of_weights(manifest: Manifest) -> str:
    graph, *weights = next(iter(manifest.graphs.values()))
    return " ".join(manifest.files[name].xxh3_128 for name in weights or [graph])

"""What a folder's format says about its rows. A job goes on by the rules that it began with."""

from dataclasses import replace
from typing import Any, NamedTuple

from qsample.bundle import Manifest
from qsample.params import SamplingParams
from qsample.runtime.seeds import scattered

# Format 2 added the column `error`. Format 3 scatters the seeds, honours a record's parameters, and clips no top_k.
FORMAT_VERSION = 3
Settings = dict[str, Any]


class Stored(NamedTuple):
    """What a folder's settings file holds."""

    format_version: int
    settings: Settings


def _is_before_format_3(begun: Stored | None) -> bool:
    return begun is not None and begun.format_version < 3


def takes_parameters(begun: Stored | None) -> bool:
    """Whether the columns of a prompt file that are sampling parameters apply."""
    return not _is_before_format_3(begun)


def first_seed(seed: int, begun: Stored | None) -> int:
    """The seed of row 0 of a job with this `--seed`. The rows count up from it."""
    return seed if seed == 0 or _is_before_format_3(begun) else scattered(seed)


def as_begun(params: SamplingParams, manifest: Manifest, begun: Stored | None) -> SamplingParams:
    """The parameters that the job's rows are drawn with, from those in its settings."""
    most = manifest.options.max_top_k
    was_clipped = _is_before_format_3(begun) and most < (params.top_k or 0) < manifest.num_valid
    return replace(params, top_k=most) if was_clipped else params

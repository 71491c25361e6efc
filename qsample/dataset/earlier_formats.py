"""All that exists only so that datasets of formats 1 and 2 resume with the rows that they would have had.

- Format 1 has no column `error`.
- Both formats count seeds up from `--seed` itself, ignore a prompt's own parameters, and clip `top_k`.
"""

from dataclasses import replace

from qsample.bundle import Manifest
from qsample.params import SamplingParams


def has_error_column(format_version: int) -> bool:
    return format_version >= 2


def scatters_seeds(format_version: int) -> bool:
    return format_version >= 3


def takes_parameters(format_version: int) -> bool:
    """Whether the columns of a prompt file that are sampling parameters apply."""
    return format_version >= 3


def with_clipped_top_k(params: SamplingParams, manifest: Manifest, format_version: int) -> SamplingParams:
    """`params`, with a `top_k` above the bundle's limit lowered to that limit if the dataset's format did so."""
    most = manifest.options.max_top_k
    was_clipped = format_version < 3 and most < (params.top_k or 0) < manifest.num_valid
    return replace(params, top_k=most) if was_clipped else params

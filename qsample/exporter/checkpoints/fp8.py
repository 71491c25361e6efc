"""FP8, as transformers, DeepSeek and AutoFP8 write it: E4M3 with one scale, or one for each row or block."""

from functools import partial

import msgspec
import torch

from qsample.exporter.checkpoints.layers import Layer, Scheme
from qsample.exporter.checkpoints.matrix import Matrix, in_blocks
from qsample.exporter.checkpoints.packing import as_scales

_SCALES = ("weight_scale_inv", "weight_scale")  # despite its name, the first is also what the values are multiplied by


class Settings(msgspec.Struct):
    weight_block_size: tuple[int, int] = (128, 128)
    expert_dtype: str = "fp8"


def scheme(settings: Settings) -> Scheme:
    if settings.expert_dtype != "fp8":
        raise ValueError(f"its experts are {settings.expert_dtype!r}")
    return Scheme("FP8", _SCALES, partial(_read, block=settings.weight_block_size), rounds_activations=True)


def _read(layer: Layer, block: tuple[int, int]) -> Matrix:
    scales = as_scales(layer.take(next(name for name in _SCALES if name in layer)))
    return in_blocks("FP8", layer.take("weight", torch.float8_e4m3fn, torch.float8_e5m2), scales, [block])

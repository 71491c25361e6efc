"""The checkpoints that NVIDIA's Model Optimizer exports for Hugging Face. Its own package is far too heavy to need."""

from functools import partial
from typing import Any

import msgspec
import torch

from qsample.exporter.checkpoints.layers import Layer, Scheme
from qsample.exporter.checkpoints.matrix import Matrix, in_blocks
from qsample.exporter.checkpoints.packing import as_scales, signed, unpack, unpack_fp4

_WEIGHTS_ONLY = ("W4A16_AWQ", "W4A16_NVFP4", "W8A16", "FP8_PB_WO")
_ALGORITHMS = (*_WEIGHTS_ONLY, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "NVFP4_AWQ", "W8A8_SQ_PER_CHANNEL")


class _LayerSettings(msgspec.Struct):
    quant_algo: str | None = None


class Settings(msgspec.Struct):
    quant_algo: str | None = None  # None if only the cache is quantized
    quantized_layers: dict[str, _LayerSettings] = {}  # of MIXED_PRECISION
    has_zero_point: Any = False


def scheme(settings: Settings) -> Scheme:
    is_mixed = settings.quant_algo == "MIXED_PRECISION"
    used = [layer.quant_algo for layer in settings.quantized_layers.values()] if is_mixed else [settings.quant_algo]
    for algorithm in used:
        if algorithm not in (None, *_ALGORITHMS):
            raise ValueError(f"its quant_algo is {algorithm!r}")
    if settings.has_zero_point:
        raise ValueError("it sets has_zero_point")
    rounds_activations = any(algorithm not in _WEIGHTS_ONLY for algorithm in used)
    read = partial(_read, has_blocks="FP8_PB_WO" in used)
    return Scheme(f"ModelOpt {settings.quant_algo}", ("weight_scale",), read, rounds_activations)


def _read(layer: Layer, has_blocks: bool) -> Matrix:
    values, scales = layer.take("weight", torch.uint8, torch.int8, torch.float8_e4m3fn), layer.take("weight_scale")
    if values.dtype == torch.float8_e4m3fn:
        scales = scales[:, 0, :, 0] if has_blocks and scales.ndim == 4 else scales
        matrix = in_blocks("FP8", values, as_scales(scales), [(128, 128)] * has_blocks)
    elif values.dtype == torch.int8:
        matrix = in_blocks(None, values, as_scales(scales), bits=8)
    elif scales.dtype == torch.float8_e4m3fn:
        matrix = in_blocks("FP4", unpack_fp4(values), as_scales(scales) * layer.take("weight_scale_2"))
    else:  # a byte holds one column of two rows, in two's complement
        values = signed(unpack(values.T, 4) ^ 8, 4).T
        scales = as_scales(scales).reshape(len(values), -1)
        matrix = in_blocks(None, values, scales, bits=4)
    if "pre_quant_scale" in layer:  # it multiplies the layer's input
        return Matrix.of_floats("a scale for each column", matrix.floats() * layer.take("pre_quant_scale"))
    return matrix

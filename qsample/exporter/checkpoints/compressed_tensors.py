"""compressed-tensors, as LLM Compressor writes it. A layer's own tensors show which of the formats it is in.

The makers' package is not used: it no longer reads the `weight_g_idx` that many published checkpoints have.
"""

from functools import partial
from typing import Any

import msgspec
import torch

from qsample.exporter.checkpoints.layers import Layer, Scheme
from qsample.exporter.checkpoints.matrix import Matrix, grouping, in_blocks
from qsample.exporter.checkpoints.packing import as_scales, signed, unpack, unpack_fp4

_KINDS = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
_FORMATS = (*(f"{kind}-quantized" for kind in _KINDS), "mixed-precision", "dense")
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


class _Weights(msgspec.Struct):
    num_bits: int = 8
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    input_activations: Any = None
    format: str | None = None


class Settings(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] = {}
    moe_sparsity_config: Any = None
    transform_config: Any = None


def scheme(settings: Settings) -> Scheme:
    groups = settings.config_groups.values()
    weights = [group.weights for group in groups if group.weights]
    for layout in (settings.format, settings.sparsity_config.get("format"), *(group.format for group in groups)):
        if layout not in (None, *_FORMATS):
            raise ValueError(f"its format is {layout!r}")
    for each in weights:
        if each.strategy not in (None, *_STRATEGIES):
            raise ValueError(f"its strategy is {each.strategy!r}")
    if settings.transform_config or settings.moe_sparsity_config:
        raise ValueError(f"it has a {'transform' if settings.transform_config else 'moe_sparsity'}_config")
    sizes = [each.block_structure or (1, each.group_size or 0) for each in weights]
    read = partial(_read, widths=sorted({each.num_bits for each in weights}), sizes=sizes)
    rounds_activations = any(group.input_activations for group in groups)
    return Scheme(f"compressed-tensors {settings.format}", ("weight_scale", "weight_packed"), read, rounds_activations)


def _read(layer: Layer, widths: list[int], sizes: list[tuple[int, int]]) -> Matrix:
    scales = as_scales(layer.take("weight_scale"))
    if "weight_global_scale" in layer:
        scales = scales.float() / layer.take("weight_global_scale")
    shape = layer.take("weight_shape").tolist() if "weight_shape" in layer else None
    zeros = layer.take("weight_zero_point") if "weight_zero_point" in layer else None
    if "weight_packed" in layer:
        values = layer.take("weight_packed", torch.int32, torch.uint8)
    else:
        values = layer.take("weight", torch.int8, torch.float8_e4m3fn)

    if values.dtype in (torch.uint8, torch.float8_e4m3fn):
        if zeros is not None and zeros.float().any():
            raise ValueError("it has floating-point values with a zero point")
        is_fp4 = values.dtype == torch.uint8
        matrix = in_blocks("FP4" if is_fp4 else "FP8", unpack_fp4(values) if is_fp4 else values, scales, sizes)
    else:
        bits = 8
        if values.dtype == torch.int32:
            rows, columns = shape or (0, 0)
            if not (bits := next((x for x in widths if -(-columns * x // 32) == values.shape[1] and x <= 8), 0)):
                raise ValueError("its weight_packed does not fit its weight_shape")
            values = signed(unpack(values, bits)[:, :columns], bits)
            if zeros is not None and zeros.dtype == torch.int32:  # they are packed down each column
                zeros = signed(unpack(zeros.T, bits)[:, :rows], bits).T
        elif all(x is None or -8 <= x.min() <= x.max() < 8 for x in (values, zeros)) and widths == [4]:
            bits = 4
        if zeros is not None and zeros.dtype != torch.int8:
            raise ValueError(f"its weight_zero_point is stored as {zeros.dtype}")
        matrix = in_blocks(None, values, scales, sizes, bits, zeros)

    if "weight_g_idx" in layer and ((groups := layer.take("weight_g_idx").long()) != -1).any():
        if groups.min() < 0 or groups.max() >= matrix.scales.shape[1]:
            raise ValueError("its weight_g_idx does not fit its scales")
        return matrix._replace(form=grouping(groups), groups=groups)
    return matrix

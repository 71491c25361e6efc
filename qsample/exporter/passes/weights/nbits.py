"""Quantized weights for ONNX Runtime: `MatMulNBits`, which multiplies by the packed weights directly."""

from functools import cache

import onnx_ir as ir
import torch

from qsample.exporter.editing import MICROSOFT, Builder, cast, replace_node, weight
from qsample.exporter.passes.weights.quantized import (
    PARTS,
    centred,
    lazy,
    packed,
    packed_zeros,
    readers,
    stacked_scales,
    stacked_values,
)

INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level


def lower_to_nbits(model: ir.Model) -> None:
    """Lower quantized weights for a CPU: it computes in float32, with the activations rounded to 8 bits."""
    _lower(model, ir.DataType.FLOAT, accuracy_level=INT8_ACTIVATIONS)


def lower_to_gpu_nbits(model: ir.Model) -> None:
    """Lower int8 and int4 weights for a device: it computes in the model's type, and rounds no activations."""
    _lower(model, None)


def _lower(model: ir.Model, dtype: ir.DataType | None, **accuracy: int) -> None:
    stored = cache(lambda matrix: _store(Builder(model.graph), matrix))
    for node, x, matrix, (first, *_) in readers(model):
        add, (values, scales, *zeros) = Builder(model.graph, node), stored(matrix)
        computed = dtype or weight(matrix).dtype
        if node.op_type == "Gather":
            # Gathering the bytes first works on the very tensor that a tied head multiplies by.
            blocks = centred(add, add("Gather", values, x))  # [B, S, blocks, block]
            factors = add("Cast", add("Gather", scales, x), to=int(ir.DataType.FLOAT))
            result = add("Reshape", add("Mul", blocks, add("Unsqueeze", factors, [3])), [0, 0, -1])
            result = cast(add, result, None if computed == ir.DataType.FLOAT else computed)
        elif first.values.dtype != torch.int8:  # no CPU kernel for fp8: this becomes float32 when it is loaded
            widened = add("Mul", add("Cast", values, to=int(ir.DataType.FLOAT)), scales)
            result = add("FusedMatMul", x, widened, transB=1, domain=MICROSOFT)
        else:
            rows, columns = weight(matrix).shape.numpy()
            sizes = {"N": rows, "K": columns, "bits": first.bits, "block_size": first.block}
            scales = cast(add, scales, computed)
            result = add("MatMulNBits", x, values, scales, *zeros, domain=MICROSOFT, **sizes, **accuracy)
        replace_node(node, result)


def _store(add: Builder, matrix: ir.Value) -> list[ir.Value]:
    """The values as [out, blocks, bytes], their scales, and any zero points. A table has none."""
    parts = matrix.meta[PARTS]
    bits, block, scales = parts[0].bits, parts[0].block, stacked_scales(parts)

    if parts[0].values.dtype == torch.int8:
        values = lazy(
            lambda: packed(parts).reshape(*scales.shape, -1), ir.DataType.UINT8, *scales.shape, block * bits // 8
        )
    else:
        values = lazy(lambda: stacked_values(parts), ir.DataType.FLOAT8E4M3FN, len(scales), block)
    stored = {"values": values, "scales": scales, "zeros": packed_zeros(parts)}
    return [add.constant(each, f"{matrix.name}.{name}") for name, each in stored.items() if each is not None]

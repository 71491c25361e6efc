"""Quantized weights in the schemes that TensorRT documents: INT4 in blocks of 64 or 128, else a scale for each channel.

For int8 in blocks TensorRT sets aside a whole dequantized matrix, and widens an unsigned table to four bytes an entry.
"""

from functools import cache

import numpy as np
import onnx_ir as ir
import torch

from qsample.exporter.editing import Builder, replace_node, weight
from qsample.exporter.passes.weights.quantized import PARTS, lazy, readers, stacked_scales, stacked_values
from qsample.exporter.quantize.rounding import Quantized, to_nearest

INT4_BLOCKS = (64, 128)


def lower_by_channel(model: ir.Model) -> None:
    stored = cache(lambda matrix: _store(Builder(model.graph), matrix))
    for node, x, matrix, _ in readers(model):
        add, (values, scales, layout) = Builder(model.graph, node), stored(matrix)
        dequantized = add("DequantizeLinear", values, scales, **layout)  # TensorRT fuses it into its reader
        if node.op_type == "Gather":
            result = add("Transpose", add("Gather", dequantized, x, axis=1), perm=[1, 2, 0])
        else:
            result = add("MatMul", x, dequantized)
        replace_node(node, result)


def _store(add: Builder, matrix: ir.Value) -> tuple[ir.Value, ir.Value, dict[str, int]]:
    """Store a quantized matrix, and return its values, its scales and the attributes for `DequantizeLinear`.

    The values are [in, out]. A tied table is then in the plan once, where a transpose would make a second copy.
    """
    parts, (rows, columns) = matrix.meta[PARTS], weight(matrix).shape.numpy()
    if parts[0].bits == 4 and parts[0].block in INT4_BLOCKS:
        kind, layout = ir.DataType.INT4, {"axis": 0, "block_size": parts[0].block}
        scales = stacked_scales(parts).T
    else:
        kind, layout = ir.DataType.FLOAT8E4M3FN, {"axis": 1}
        if parts[0].values.dtype == torch.int8:
            kind, parts = ir.DataType.INT8, [_by_channel(part) for part in parts]
        scales = stacked_scales(parts)[:, 0]
    values = lazy(lambda: stacked_values(parts).T.astype(kind.numpy(), copy=False), kind, columns, rows)
    scales = np.ascontiguousarray(scales).astype(weight(matrix).dtype.numpy())
    return add.constant(values, f"{matrix.name}.values"), add.constant(scales, f"{matrix.name}.scales"), layout


def _by_channel(part: Quantized) -> Quantized:
    if part.zeros is None and (part.scales == part.scales[:, :1]).all():  # as a checkpoint may have it
        return Quantized(part.values, part.scales[:, :1], 8)
    matrix = torch.empty(part.values.shape)
    part.write_to(matrix)
    return to_nearest(matrix, 8, block=matrix.shape[1])

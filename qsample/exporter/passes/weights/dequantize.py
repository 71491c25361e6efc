"""Quantized weights in standard operators: `DequantizeLinear` straight into `MatMul`, which runtimes fuse."""

from functools import cache

import numpy as np
import onnx_ir as ir
import torch

from qsample.exporter.editing import Builder, cast, replace_node, weight
from qsample.exporter.passes.weights.quantized import (
    IS_TABLE,
    PARTS,
    centred,
    lazy,
    readers,
    stacked_scales,
    stacked_values,
    stacked_zeros,
    unsigned,
)


def lower_to_dequantize(model: ir.Model) -> None:
    found = readers(model)
    # TensorRT lets nothing but DequantizeLinear read an int8 constant, so a table that is looked up is unsigned.
    looked_up = {reader.matrix for reader in found if reader.matrix.meta.get(IS_TABLE)}
    stored = cache(lambda matrix: _store(Builder(model.graph), matrix, is_unsigned=matrix in looked_up))
    for node, x, matrix, parts in found:
        add, (values, scales, *zeros) = Builder(model.graph, node), stored(matrix)
        block, dtype = parts[0].block, weight(matrix).dtype
        if node.op_type == "Gather":
            replace_node(node, _look_up(add, x, values, scales, block, dtype))
            continue
        if matrix in looked_up:  # a tied head: runtimes fold this when they load the graph
            values = add("Cast", centred(add, values), to=int(ir.DataType.INT8))
        by_row = len(weight(scales).shape) == 1
        layout = {"axis": 1} if by_row else {"axis": 0, "block_size": block}
        dequantized = add("DequantizeLinear", values, cast(add, scales, dtype), *zeros, **layout)
        replace_node(node, add("MatMul", x, dequantized))


def _store(add: Builder, matrix: ir.Value, is_unsigned: bool) -> list[ir.Value]:
    """The values as [in, out], which the fusion needs, their scales, and any zero points. A table has none."""
    parts, (rows, columns) = matrix.meta[PARTS], weight(matrix).shape.numpy()
    scales = np.ascontiguousarray(stacked_scales(parts).T)
    if is_unsigned:
        values = lazy(lambda: unsigned(parts).T, ir.DataType.UINT8, columns, rows)
    elif parts[0].values.dtype == torch.int8:
        kind = ir.DataType.INT4 if parts[0].bits == 4 else ir.DataType.INT8
        values = lazy(lambda: stacked_values(parts).T.astype(kind.numpy(), copy=False), kind, columns, rows)
    else:
        values, scales = lazy(lambda: stacked_values(parts).T, ir.DataType.FLOAT8E4M3FN, columns, rows), scales[0]
    stored = [add.constant(values, f"{matrix.name}.values"), add.constant(scales, f"{matrix.name}.scales")]
    if (zeros := stacked_zeros(parts)) is not None:
        like_values = ir.Tensor(np.ascontiguousarray(zeros.T).astype(values.dtype.numpy()), values.dtype)
        stored.append(add.constant(like_values, f"{matrix.name}.zeros"))
    return stored


def _look_up(
    add: Builder, ids: ir.Value, values: ir.Value, scales: ir.Value, block: int, dtype: ir.DataType
) -> ir.Value:
    """Look up embeddings. A token's is one column, so the table is never dequantized whole."""
    own_scales = add.constant(ir.Tensor(weight(scales).numpy()))  # ONNX Runtime fuses no head whose scales are shared
    columns = add("Cast", centred(add, add("Gather", values, ids, axis=1)), to=int(dtype))
    blocks = add("Reshape", add("Transpose", columns, perm=[1, 2, 0]), [0, 0, -1, block])  # [B, S, blocks, block]
    factors = add("Transpose", add("Gather", own_scales, ids, axis=1), perm=[1, 2, 0])
    scaled = add("Mul", blocks, add("Unsqueeze", add("Cast", factors, to=int(dtype)), [3]))
    return add("Reshape", scaled, [0, 0, -1])

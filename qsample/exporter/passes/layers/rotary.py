"""Lower the rotary marker where no attention kernel has taken it in."""

from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import attribute, cast, columns_of, inputs, made_by, replace, size, to_rewrite, weight
from qsample.nn.markers import ROTARY


def join_partial_rotary(model: ir.Model) -> None:
    """Make one marker of a head that the model splits, rotates in part, and puts together again."""
    for add, node in to_rewrite(model, "Concat"):
        result, (rotated, *others) = node.outputs[0], inputs(node)
        if len(others) != 1 or not (given := made_by(rotated, ROTARY)) or attribute(result, "axis") not in (-1, 3):
            continue
        head, start = columns_of(given[0])
        if start == 0 and columns_of(others[0]) == (head, size(rotated, 3)) and head.shape == result.shape:
            settings = {"interleaved": attribute(rotated, "interleaved"), "size": size(head, 3)}
            replace(result, add(ROTARY, head, *given[1:], domain="qsample", **settings))


def tables_of(rotated: ir.Value) -> list[ir.Value]:
    """The cos and sin of the marker that makes `rotated`. They are converted to its type, for all their users."""
    tables, dtype = made_by(rotated, ROTARY)[2:], rotated.dtype or ir.DataType.FLOAT
    for table in tables:
        if table.dtype != dtype:
            table.const_value = ir.tensor(weight(table).numpy().astype(dtype.numpy()), name=table.name)
            table.type = ir.TensorType(dtype)
    return tables


def use_standard_rotary(model: ir.Model) -> None:
    """Use ONNX's `RotaryEmbedding`, which opset 23 brought."""
    wide = cache(lambda positions: cast(add, positions, ir.DataType.INT64))
    for add, node in to_rewrite(model, ROTARY):
        result, (x, positions, *_) = node.outputs[0], inputs(node)
        (cos, sin), heads, width = tables_of(result), size(x, 2), size(x, 3)
        settings = {"num_heads": heads, "interleaved": attribute(result, "interleaved")}
        settings["rotary_embedding_dim"] = 2 * size(cos, 1) % width  # 0 stands for the whole head
        flat = add("RotaryEmbedding", add("Reshape", x, [0, 0, heads * width]), cos, sin, wide(positions), **settings)
        flat.type, flat.shape = x.type, x.shape and ir.Shape([*x.shape[:2], heads * width])
        replace(result, add("Reshape", flat, [0, 0, heads, width]))


def spell_out_rotary(model: ir.Model) -> None:
    """Use x * cos + (-second, first) * sin, which compilers know how to fuse."""

    @cache
    def factor(table: ir.Value, positions: ir.Value, interleaved: bool) -> ir.Value:
        rows = add("Unsqueeze", add("Gather", table, positions), [2, 4] if interleaved else [2])
        return add("Concat", rows, rows, axis=-1)

    def part(x: ir.Value, start: int, stop: int, axis: int) -> ir.Value:
        return add("Slice", x, [start], [stop], [axis], [1])

    for add, node in to_rewrite(model, ROTARY):
        result, (whole, positions, *_) = node.outputs[0], inputs(node)
        tables, width, interleaved = tables_of(result), attribute(result, "size"), attribute(result, "interleaved")
        span = 2 * size(tables[0], 1)
        x, half, axis = whole if span == width else part(whole, 0, span, 3), span // 2, 3
        if interleaved:  # each pair is then a head of its own, on a fifth axis
            x, half, axis = add("Reshape", x, [0, 0, 0, half, 2]), 1, 4
        negated = add("Mul", part(x, half, 2**63 - 1, axis), np.asarray(-1, weight(tables[0]).dtype.numpy()))
        turned = add("Concat", negated, part(x, 0, half, axis), axis=-1)
        cos, sin = (factor(table, positions, interleaved) for table in tables)
        x = add("Add", add("Mul", x, cos), add("Mul", turned, sin))
        x = add("Reshape", x, [0, 0, 0, span]) if interleaved else x
        replace(result, x if span == width else add("Concat", x, part(whole, span, width, 3), axis=-1))

"""8-bit projections as plain integer products, for ONNX Runtime: `--tune throughput`.

`MatMulNBits` applies a scale to every block of a row, which makes it slower than float32 from a few tokens on. With one
scale for each row of weights and one for each token, a product is an integer GEMM, which is twice as fast on AVX2.
Rotating both sides first makes up for the coarser scales. That takes eight nodes for one, which a step of a single
token does not win back.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.editing import MICROSOFT, Builder, inputs, prune, replace, weight
from qsample.exporter.passes.quantized import Parts, centred, lazy, quantized_weights, stacked_scales, unsigned
from qsample.exporter.quantize.rotation import mixer

ZERO = np.uint8(128)  # both sides are unsigned: AVX2's product of unsigned by signed bytes saturates
TOP = 127


def rotated(add: Builder, x: ir.Value, width: int) -> ir.Value:
    """`x` [..., width] after `rotation.rotate`."""
    matrix, name = mixer(width).numpy(), f"qsample/mixer.{width}"
    constant = add.graph.initializers[name] if name in add.graph.initializers else add.constant(matrix, name)
    if x.shape is None:
        return add("Reshape", add("MatMul", add("Reshape", x, [-1, len(matrix)]), constant), add("Shape", x))
    leading = [0] * (len(x.shape) - 1)
    mixed = add("MatMul", add("Reshape", x, [*leading, width // len(matrix), len(matrix)]), constant)
    return add("Reshape", mixed, [*leading, width])


def lower_to_integers(model: ir.Model) -> int:
    graph, count = model.graph, 0
    rounded: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    chosen: dict[ir.Value, Parts] = {}
    for matrix, parts in quantized_weights(model).items():
        by_row = [part.by_row for part in parts if part.by_row is not None]
        if by_row and any(user.op_type != "Gather" for user in matrix.consumers()):
            chosen[matrix] = by_row

    @cache
    def stored(matrix: ir.Value) -> tuple[ir.Value, ir.Value]:
        parts, add, (rows, width) = chosen[matrix], Builder(graph), weight(matrix).shape.numpy()
        values = lazy(lambda: unsigned(parts).T, ir.DataType.UINT8, width, rows)
        scales = stacked_scales(parts)[:, 0].astype(np.float32) / TOP  # a token's own scale is its peak over TOP
        return add.constant(values, f"{matrix.name}.values"), add.constant(scales, f"{matrix.name}.scales")

    for node in list(graph):
        read = [value for value in inputs(node) if value in chosen]
        if not read:
            continue
        (matrix,) = read
        add, (values, scales), width = Builder(graph, node), stored(matrix), weight(matrix).shape.numpy()[1]
        if node.op_type == "Gather":  # a tied table: a token's embedding is one column
            ids = inputs(node)[1]
            picked = add("Transpose", centred(add, add("Gather", values, ids, axis=1)), perm=[1, 2, 0])
            by = add("Unsqueeze", add("Mul", add("Gather", scales, ids), np.float32(TOP)), [2])
            result = rotated(add, add("Mul", picked, by), width)
        else:
            x = inputs(node)[0]
            if x not in rounded:
                mixed = rotated(add, x, width)
                peak = add("ReduceMax", add("Abs", mixed), [-1])
                rounded[x] = add("QuantizeLinear", add("Div", mixed, peak), np.float32(1 / TOP), ZERO), peak
            integers, peak = rounded[x]
            result = add("MatMulIntegerToFloat", integers, values, peak, scales, ZERO, ZERO, domain=MICROSOFT)
        replace(node.outputs[0], result)
        count += 1
    prune(model)
    return count

"""Spell `Attention` in plain operators, which every compiler takes.

tensorrt-rtx 1.7 refuses the operator with a softcap, in float32 or with an odd head size. When told that it may
decompose it, it reads freed memory if the graph also has a `Loop`.
"""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, replace, size, to_rewrite, weight
from qsample.exporter.passes.attention.parts import Attended

FLOAT = int(ir.DataType.FLOAT)


def spell_out_attention(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "Attention"):
        spell_out(add, node)


def spell_out(add: Builder, node: ir.Node) -> None:
    result, (query, keys, values, mask, sinks) = node.outputs[0], Attended.of(node)
    heads, width, softcap = size(query, 1), size(query, 3), attribute(result, "softcap")
    kv_heads, length = size(keys, 1), size(keys, 2)
    # The heads that share a key become more rows of one product, so the cache is never repeated.
    grouped = add("Reshape", query, [0, kv_heads, -1, width])
    scores = add("Cast", add("MatMul", grouped, add("Transpose", keys, perm=[0, 1, 3, 2])), to=FLOAT)
    scores = add("Mul", add("Reshape", scores, [0, heads, -1, length]), np.float32(attribute(result, "scale")))
    if softcap:
        scores = add("Mul", add("Tanh", add("Div", scores, np.float32(softcap))), np.float32(softcap))
    weights = softmax(add, add("Where", mask, scores, np.float32(-np.inf)), sinks, length, np.float32)
    weights = add("Cast", add("Reshape", weights, [0, kv_heads, -1, length]), to=int(query.dtype or FLOAT))
    replace(result, add("Reshape", add("MatMul", weights, values), [0, heads, -1, width]))


def softmax(add: Builder, scores: ir.Value, sinks: ir.Value | None, length: int, dtype: type) -> ir.Value:
    """The softmax of `scores` [B, heads, S, length], in which each head's sink takes its share if it has one."""
    if sinks is None:
        return add("Softmax", scores, axis=-1)
    each = add(
        "Expand", weight(sinks).numpy().astype(dtype)[:, None, None], add("Shape", add("Slice", scores, [0], [1], [3]))
    )
    return add("Slice", add("Softmax", add("Concat", scores, each, axis=-1), axis=-1), [0], [length], [3])

"""Spell `Attention` in plain operators, which every compiler takes.

tensorrt-rtx 1.7 refuses the operator with a softcap, in float32 or with an odd head size. When told that it may
decompose it, it reads freed memory if the graph also has a `Loop`.
"""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, cast, replace, size, to_rewrite, weight
from qsample.exporter.passes.attention.parts import Attended

HIDDEN_IN_HALF = -30000  # the score of a masked position where float16 is all that there is


def spell_out_attention(model: ir.Model, in_half: bool = False) -> None:
    for add, node in to_rewrite(model, "Attention"):
        spell_out(add, node, in_half)


def spell_out(add: Builder, node: ir.Node, in_half: bool = False) -> None:
    """Scores are float32, or with `in_half` float16, for which the query is scaled first and the mask is finite."""
    result, (query, keys, values, mask, sinks) = node.outputs[0], Attended.of(node)
    heads, width, softcap = size(query, 1), size(query, 3), attribute(result, "softcap")
    kv_heads, length, number = size(keys, 1), size(keys, 2), np.float16 if in_half else np.float32
    scale = number(attribute(result, "scale"))
    # The heads that share a key become more rows of one product, so the cache is never repeated.
    grouped = add("Reshape", add("Mul", query, scale) if in_half else query, [0, kv_heads, -1, width])
    scores = add("Reshape", add("MatMul", grouped, add("Transpose", keys, perm=[0, 1, 3, 2])), [0, heads, -1, length])
    if not in_half:
        scores = add("Mul", cast(add, scores, ir.DataType.FLOAT), scale)
    if softcap:
        scores = add("Mul", add("Tanh", add("Div", scores, number(softcap))), number(softcap))
    scores = add("Where", mask, scores, number(HIDDEN_IN_HALF if in_half else -np.inf))
    if sinks is not None:  # each head's sink is one more score, whose weight is then dropped
        column = add("Shape", add("Slice", scores, [0], [1], [3]))
        each = add("Expand", weight(sinks).numpy().astype(number)[:, None, None], column)
        scores = add("Concat", scores, each, axis=-1)
    weights = add("Softmax", scores, axis=-1)
    weights = weights if sinks is None else add("Slice", weights, [0], [length], [3])
    weights = cast(add, add("Reshape", weights, [0, kv_heads, -1, length]), None if in_half else query.dtype)
    replace(result, add("Reshape", add("MatMul", weights, values), [0, heads, -1, width]))

"""Spell `Attention` in plain operators that stay within float16: the query is scaled first, and the mask is finite."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, nodes, replace, size
from qsample.exporter.passes.attention.parts import Attended
from qsample.exporter.passes.attention.plain import softmax

HIDDEN = np.float16(-30000)  # the score of a masked position


def attend_in_half(model: ir.Model) -> None:
    for node in nodes(model.graph, "Attention"):
        result, (query, keys, values, mask, sinks) = node.outputs[0], Attended.of(node)
        heads, width, softcap = size(query, 1), size(query, 3), attribute(result, "softcap")
        add, kv_heads, length = Builder(model.graph, node), size(keys, 1), size(keys, 2)
        scaled = add("Mul", query, np.float16(attribute(result, "scale")))
        grouped = add("Reshape", scaled, [0, kv_heads, -1, width])
        scores = add("MatMul", grouped, add("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = add("Reshape", scores, [0, heads, -1, length])
        if softcap:
            scores = add("Mul", add("Tanh", add("Div", scores, np.float16(softcap))), np.float16(softcap))
        weights = softmax(add, add("Where", mask, scores, HIDDEN), sinks, length, np.float16)
        attended = add("MatMul", add("Reshape", weights, [0, kv_heads, -1, length]), values)
        replace(result, add("Reshape", attended, [0, heads, -1, width]))

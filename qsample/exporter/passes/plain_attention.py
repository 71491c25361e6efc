"""Spell `Attention` in plain operators, which every compiler takes.

tensorrt-rtx 1.7 refuses the operator with a softcap, in float32 or with an odd head size. When told that it may
decompose it, it reads freed memory if the graph also has a `Loop`.
"""

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.editing import Builder, attribute, inputs, nodes, prune, replace, size

FLOAT = int(ir.DataType.FLOAT)


def spell_out_attention(model: ir.Model) -> None:
    for node in nodes(model.graph, "Attention"):
        result, (query, keys, values, mask) = node.outputs[0], inputs(node)
        heads, width, softcap = size(query, 1), size(query, 3), attribute(result, "softcap")
        add, kv_heads, length = Builder(model.graph, node), size(keys, 1), size(keys, 2)
        # The heads that share a key become more rows of one product, so the cache is never repeated.
        grouped = add("Reshape", query, [0, kv_heads, -1, width])
        scores = add("Cast", add("MatMul", grouped, add("Transpose", keys, perm=[0, 1, 3, 2])), to=FLOAT)
        scores = add("Mul", add("Reshape", scores, [0, heads, -1, length]), np.float32(attribute(result, "scale")))
        if softcap:
            scores = add("Mul", add("Tanh", add("Div", scores, np.float32(softcap))), np.float32(softcap))
        weights = add("Softmax", add("Where", mask, scores, np.float32(-np.inf)), axis=-1)
        weights = add("Cast", add("Reshape", weights, [0, kv_heads, -1, length]), to=int(query.dtype or FLOAT))
        replace(result, add("Reshape", add("MatMul", weights, values), [0, heads, -1, width]))
    prune(model)

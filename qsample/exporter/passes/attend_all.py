"""Attention with no mask, as a speech model has to its audio."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.attention_parts import Dismantler, merged
from qsample.exporter.passes.chains import add_step
from qsample.exporter.passes.editing import MICROSOFT, Builder, attribute, inputs, nodes, prune, replace, size
from qsample.exporter.passes.live_attention import HEAD_SIZES, TYPES
from qsample.kernels import GROUP
from qsample.nn.attention import ATTEND_ALL


def _scaled_query(add: Builder, node: ir.Node) -> ir.Value:
    query, scale = inputs(node)[0], attribute(node.outputs[0], "scale")
    return query if scale == 1 else add("Mul", query, np.asarray(scale, (query.dtype or ir.DataType.FLOAT).numpy()))


def attend_all_plainly(model: ir.Model) -> int:
    found = nodes(model.graph, ATTEND_ALL)
    for node in found:
        add, (_, keys, values) = Builder(model.graph, node), inputs(node)
        scores = add("MatMul", _scaled_query(add, node), add("Transpose", keys, perm=[0, 1, 3, 2]))
        replace(node.outputs[0], add("MatMul", add("Softmax", scores, axis=-1), values))
    prune(model)
    return len(found)


def attend_all_fused(model: ir.Model) -> int:
    """By the standard operator, where TensorRT has a kernel for it."""
    found = [node for node in nodes(model.graph, ATTEND_ALL) if inputs(node)[0].dtype in TYPES]
    found = [node for node in found if size(inputs(node)[0], 3) in HEAD_SIZES]
    for node in found:
        add = Builder(model.graph, node)
        replace(node.outputs[0], add("Attention", _scaled_query(add, node), *inputs(node)[1:], scale=1.0))
    prune(model)
    return len(found)


def attend_all_by_heads(model: ir.Model) -> int:
    """ONNX Runtime's operator, which never holds all of an encoder's scores."""
    found = nodes(model.graph, ATTEND_ALL)
    for node in found:
        add, settings = Builder(model.graph, node), {"num_heads": size(inputs(node)[0], 1), **node.attributes}
        flat = [merged(add, each) for each in inputs(node)]
        Dismantler(model).put_in_place(node, add("MultiHeadAttention", *flat, domain=MICROSOFT, **settings))
    prune(model)
    return len(found)


def attend_all_natively(model: ir.Model) -> int:
    """Keys and values that are the graph's inputs are in the kernels' layout already."""
    found = nodes(model.graph, ATTEND_ALL)
    for node in found:
        add, (query, keys, values) = Builder(model.graph, node), inputs(node)
        heads, length, width = (size(keys, axis) for axis in (1, 2, 3))
        if not keys.is_graph_input():
            keys, values = _as_keys(add, keys), _as_values(add, values)
        operands = {"query": merged(add, query), "key_cache": keys, "value_cache": values}
        settings = {"heads": heads, "kv_heads": heads, "size": width, "scale": attribute(node.outputs[0], "scale")}
        Dismantler(model).put_in_place(node, *add_step(add, "attention", operands, sees=length, **settings))
    prune(model)
    return len(found)


def lay_out_natively(model: ir.Model) -> int:
    """An encoder's outputs."""
    add, outputs = Builder(model.graph), model.graph.outputs
    for place, output in enumerate(list(outputs)):
        laid_out = (_as_keys if "key" in str(output.name) else _as_values)(add, output)
        laid_out.name, output.name = output.name, laid_out.name
        outputs[place] = laid_out
    return len(outputs)


def _as_keys(add: Builder, x: ir.Value) -> ir.Value:
    padded = add("Pad", x, [0, 0, 0, 0, 0, 0, -size(x, 2) % GROUP, 0])
    return add("Transpose", add("Reshape", padded, [0, 0, -1, GROUP, size(x, 3)]), perm=[0, 1, 2, 4, 3])


def _as_values(add: Builder, x: ir.Value) -> ir.Value:
    return add("Pad", x, [0, 0, 0, 0, 0, 0, -size(x, 2) % GROUP, -size(x, 3) % GROUP])

"""The cache update without `TensorScatter`, for compilers that stop at opset 18."""

import onnx_ir as ir

from qsample.exporter.passes.editing import Builder, inputs, nodes, prune, replace


def spell_out_cache_writes(model: ir.Model) -> None:
    for node in nodes(model.graph, "TensorScatter"):
        add, (cache, new, start) = Builder(model.graph, node), inputs(node)
        shape = add("Shape", new)  # [B, heads, S, head size]
        steps = add("Unsqueeze", add("Range", 0, add("Gather", shape, 2), 1), [1])
        places = add("Expand", add("Add", add("Reshape", start, [-1, 1, 1, 1]), steps), shape)
        replace(node.outputs[0], add("ScatterElements", cache, places, new, axis=2))
    prune(model)

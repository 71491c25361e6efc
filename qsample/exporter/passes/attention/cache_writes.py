"""The cache update without `TensorScatter`, for compilers that stop at opset 18 or cannot wrap round."""

import onnx_ir as ir

from qsample.exporter.passes.attention.smaller_caches import remainder
from qsample.exporter.passes.editing import Builder, attribute, inputs, nodes, replace, size


def spell_out_cache_writes(model: ir.Model) -> None:
    _spell_out(model, nodes(model.graph, "TensorScatter"))


def spell_out_ring_writes(model: ir.Model) -> None:
    _spell_out(model, [node for node in nodes(model.graph, "TensorScatter") if is_circular(node)])


def is_circular(write: ir.Node) -> bool:
    return bool(attribute(write.outputs[0], "mode") == "circular")


def _spell_out(model: ir.Model, writes: list[ir.Node]) -> None:
    for node in writes:
        add, (cache, new, start) = Builder(model.graph, node), inputs(node)
        shape = add("Shape", new)  # [B, heads, S, head size]
        steps = add("Unsqueeze", add("Range", 0, add("Gather", shape, 2), 1), [1])
        places = add("Add", add("Reshape", start, [-1, 1, 1, 1]), steps)
        if is_circular(node):
            places = remainder(add, add("Cast", places, to=int(ir.DataType.INT32)), size(cache, 2))
        replace(node.outputs[0], add("ScatterElements", cache, add("Expand", places, shape), new, axis=2))

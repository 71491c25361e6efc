"""The cache update without `TensorScatter`, for compilers that stop at opset 18 or cannot wrap round."""

import onnx_ir as ir

from qsample.exporter.editing import attribute, inputs, replace_node, size, to_rewrite
from qsample.exporter.passes.attention.smaller_caches import remainder


def is_circular(write: ir.Node) -> bool:
    return bool(attribute(write.outputs[0], "mode") == "circular")


def spell_out_cache_writes(model: ir.Model, only_rings: bool = False) -> None:
    for add, node in to_rewrite(model, "TensorScatter"):
        if only_rings and not is_circular(node):
            continue
        cache, new, start = inputs(node)
        shape = add("Shape", new)  # [B, heads, S, head size]
        steps = add("Unsqueeze", add("Range", 0, add("Gather", shape, 2), 1), [1])
        places = add("Add", add("Reshape", start, [-1, 1, 1, 1]), steps)
        if is_circular(node):
            places = remainder(add, add("Cast", places, to=int(ir.DataType.INT32)), size(cache, 2))
        replace_node(node, add("ScatterElements", cache, add("Expand", places, shape), new, axis=2))

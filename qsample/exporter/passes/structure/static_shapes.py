"""Give dynamic axes a size, and work out what depended on them."""

from collections.abc import Mapping

import onnx_ir as ir
from onnxscript.optimizer import fold_constants

from qsample.exporter.editing import UNPICKED, prune, replace_node, to_rewrite


def fix_axes(model: ir.Model, sizes: Mapping[str, int]) -> None:
    for add, node in to_rewrite(model, "Identity", "Cast", "Reshape"):
        if str(node.outputs[0].name).startswith(UNPICKED):  # folding may remove it, and a scoring graph needs the name
            same = add(node.op_type, *node.inputs, **node.attributes)
            replace_node(node, add("Max", same, same))
    for value in [*model.graph.inputs, *(output for node in model.graph for output in node.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(str(axis), axis) for axis in value.shape])
    fold_constants(model, onnx_shape_inference=True, input_size_limit=64, output_size_limit=1 << 12)
    prune(model)

"""Expand an operand of a comparison that broadcasts both ways, which Qualcomm's compiler fails on."""

import onnx_ir as ir

from qsample.exporter.editing import inputs, to_rewrite


def expand_comparisons(model: ir.Model) -> None:
    """Expand a comparison's first operand if neither has the result's shape. Every shape must be static."""
    for add, node in to_rewrite(model, "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        shape = node.outputs[0].shape
        assert shape is not None, f"{node.name} has no shape"
        if all(operand.shape != shape for operand in inputs(node)):
            node.replace_input_with(0, add("Expand", inputs(node)[0], shape.numpy()))

"""Norms and residual sums as steps of the native kernels, so that they do not break a chain."""

import onnx_ir as ir

from qsample.exporter.passes.chains import add_step
from qsample.exporter.passes.editing import Builder, attribute, inputs, nodes, prune, replace
from qsample.exporter.passes.norms import RMS_NORM


def normalize_natively(model: ir.Model) -> int:
    found = nodes(model.graph, RMS_NORM)
    for node in found:
        result, (x, weight) = node.outputs[0], inputs(node)
        add, epsilon = Builder(model.graph, node), attribute(result, "epsilon")
        replace(result, *add_step(add, "norm", {"x": x, "weight": weight}, epsilon=epsilon))
    prune(model)
    return len(found)


def add_natively(model: ir.Model) -> int:
    found = [node for node in nodes(model.graph, "Add") if _is_residual(*inputs(node))]
    for node in found:
        a, b = inputs(node)
        replace(node.outputs[0], *add_step(Builder(model.graph, node), "add", {"a": a, "b": b}))
    prune(model)
    return len(found)


def _is_residual(a: ir.Value, b: ir.Value) -> bool:
    is_hidden = a.dtype == ir.DataType.FLOAT and a.shape is not None and len(a.shape) == 3
    return is_hidden and a.shape == b.shape and None not in a.shape  # type: ignore[operator]

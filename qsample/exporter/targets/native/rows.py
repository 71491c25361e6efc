"""Norms, rotary embedding, gates and residual sums as native operations, where no larger one has taken them in."""

import onnx_ir as ir

from qsample.exporter.editing import Builder, columns_of, graph_input, inputs, replace_node, size
from qsample.exporter.passes.layers.norms import is_residual
from qsample.exporter.targets.native.chains import add_operation
from qsample.nn.markers import GATE, NORM, ROTARY


def compute_rows_natively(model: ir.Model) -> None:
    graph = model.graph
    for node in list(graph):
        given, settings = inputs(node), {name: each.value for name, each in node.attributes.items()}
        if node.op_type == NORM:
            kind, operands = "norm", dict(zip(("x", "weight", "bias"), given, strict=False))
        elif node.op_type == ROTARY:
            kind, operands = "rotate", {"x": given[0], "cos": given[2], "sin": given[3]}
            operands["start_position"] = graph_input(graph, "start_position")
        elif node.op_type == GATE:
            kind, operands = "gate", {}
            for name, value in zip(("x", "factor"), given, strict=False):
                operands[name], settings[f"{name}_at"] = columns_of(value)
            settings["width"] = size(node.outputs[0], -1)
        elif node.op_type == "Add" and given[0].dtype == ir.DataType.FLOAT and is_residual(*given):
            kind, operands = "add", {"a": given[0], "b": given[1]}
        else:
            continue
        replace_node(node, *add_operation(Builder(graph, node), kind, operands, **settings))

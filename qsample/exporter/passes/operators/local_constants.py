"""Give the body of each `If` and `Loop` its own copy of the constants that it reads.

ONNX Runtime 1.32's TensorRT provider parses a body alone, where a constant from outside is an input of unknown value.
"""

import onnx_ir as ir

from qsample.exporter.editing import Builder, weight


def copy_constants_into_bodies(model: ir.Model) -> None:
    for number, body in enumerate(model.graph.subgraphs()):
        copies: dict[ir.Value, ir.Value] = {}
        for node in body:
            for place, value in enumerate(node.inputs):
                if value is None or not value.is_initializer() or value.graph is body:
                    continue
                if value not in copies:
                    copies[value] = Builder(body).constant(weight(value).numpy(), f"{value.name}.{number}")
                node.replace_input_with(place, copies[value])

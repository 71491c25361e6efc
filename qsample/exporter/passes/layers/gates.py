"""Complete the gate marker with its factor, and lower it where no kernel has taken it in."""

import math

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import (
    Builder,
    attribute,
    columns_of,
    inputs,
    made_by,
    only_consumer,
    replace,
    size,
    to_rewrite,
)
from qsample.nn.markers import CLAMPED_SILU, GATE

FIRST_OPSET_WITH_GELU = 20


def join_gates(model: ir.Model) -> None:
    """Where an activation is only multiplied by a tensor of its own shape, make that tensor the marker's factor."""
    for add, node in to_rewrite(model, GATE):
        activated, product = node.outputs[0], only_consumer(node.outputs[0], "Mul")
        for factor in made_by(product, "Mul") if len(node.inputs) == 1 else ():
            if product is not None and factor is not activated and factor.shape == activated.shape == product.shape:
                replace(product, add(GATE, node.inputs[0], factor, domain=node.domain, **node.attributes))
    model.graph.sort()  # a factor may be made after its activation


def packed_input(gated: ir.Value, *activations: str) -> ir.Value | None:
    """The tensor whose two halves are the inputs of the gate that makes `gated`, if it has one of `activations`."""
    halves = made_by(gated, GATE)
    if len(halves) != 2 or attribute(gated, "activation") not in activations:
        return None
    (packed, start), width = columns_of(halves[0]), size(gated, -1)
    is_whole = packed.shape is not None and packed.shape[-1] == 2 * width
    return packed if is_whole and start == 0 and columns_of(halves[1]) == (packed, width) else None


def spell_out_gates(model: ir.Model) -> None:
    for add, node in to_rewrite(model, GATE):
        replace(node.outputs[0], _spelled(add, node, model.opset_imports[""]))


def _spelled(add: Builder, node: ir.Node, opset: int) -> ir.Value:
    result, (x, *factor) = node.outputs[0], inputs(node)
    activation = attribute(result, "activation")

    def number(value: float) -> np.ndarray:
        return np.asarray(value, (result.dtype or ir.DataType.FLOAT).numpy())

    if activation == CLAMPED_SILU:
        limit = attribute(result, "limit")
        x = add("Min", x, number(limit))
        factor = [add("Add", add("Max", add("Min", factor[0], number(limit)), number(-limit)), number(1))]
        activated = add("Mul", x, add("Sigmoid", add("Mul", x, number(attribute(result, "alpha")))))
    elif activation in ("sigmoid", "silu"):
        activated = add("Sigmoid", x) if activation == "sigmoid" else add("Mul", x, add("Sigmoid", x))
    elif opset >= FIRST_OPSET_WITH_GELU:
        activated = add("Gelu", x, approximate="none" if activation == "gelu" else "tanh")
    else:
        if activation == "gelu":
            curve = add("Erf", add("Mul", x, number(math.sqrt(0.5))))
        else:
            cubic = add("Add", x, add("Mul", add("Pow", x, number(3)), number(0.044715)))
            curve = add("Tanh", add("Mul", cubic, number(math.sqrt(2 / math.pi))))
        activated = add("Mul", add("Mul", x, number(0.5)), add("Add", curve, number(1)))
    return add("Mul", activated, *factor) if factor else activated

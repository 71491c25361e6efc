"""A hybrid's recurrences as native operations, which take a token at a time and update the state in place."""

from typing import Any

import onnx_ir as ir

from qsample.exporter.editing import columns_of, inputs, made_by, only_consumer, replace, replace_node, size, to_rewrite
from qsample.exporter.passes.layers.recurrence import taps_of
from qsample.exporter.targets.native.chains import add_operation, slot_operands
from qsample.kernels import GROUP
from qsample.nn.recurrence import CONVOLVE, RECUR

OUTPUTS = ("out", "state_out")


def convolve_natively(model: ir.Model) -> None:
    """The operation takes in the products that LFM2 has before and after its convolution."""
    for add, node in to_rewrite(model, CONVOLVE):
        (x, state, *_), (taps, bias) = inputs(node), taps_of(node)
        result, factors = node.outputs[0], {"x": x}
        if (pair := made_by(x, "Mul")) and all(each.shape == x.shape for each in pair):
            factors = {"x": pair[0], "before": pair[1]}
        gated = only_consumer(result, "Mul")
        for gate in made_by(gated, "Mul"):
            if gated is not None and gate is not result and columns_of(gate)[0] is columns_of(factors["x"])[0]:
                result, factors["after"] = gated, gate
                break
        operands = slot_operands(model.graph) | {"state": state, "taps": add.constant(taps)}
        operands["bias"] = None if bias is None else add.constant(bias)
        settings: dict[str, Any] = {}
        for name, factor in factors.items():
            operands[name], settings[f"{name}_at"] = columns_of(factor)
        convolved, successor = add_operation(add, "convolve", operands, OUTPUTS, **settings)
        replace(result, convolved)
        replace(node.outputs[1], successor)


def recur_natively(model: ir.Model) -> None:
    for add, node in to_rewrite(model, RECUR):
        if size(node.outputs[1], 3) % GROUP == 0:
            operands = dict(zip(("query", "key", "value", "decay", "state", "rate"), inputs(node), strict=False))
            replace_node(node, *add_operation(add, "recur", {**slot_operands(model.graph), **operands}, OUTPUTS))

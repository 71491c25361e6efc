"""A hybrid's recurrences as native operations, which take a token at a time and update the state in place."""

from typing import Any

import onnx_ir as ir

from qsample.exporter.passes.editing import (
    Builder,
    columns_of,
    graph_input,
    inputs,
    made_by,
    nodes,
    only_consumer,
    replace,
    size,
)
from qsample.exporter.passes.layers.recurrence import taps_of
from qsample.exporter.targets.native.chains import add_operation
from qsample.kernels import GROUP
from qsample.nn.recurrence import CONVOLVE, RECUR

OUTPUTS = ("out", "state_out")


def _rows(graph: ir.Graph) -> dict[str, ir.Value | None]:
    return {name: graph_input(graph, name) for name in ("start_position", "num_tokens")}


def convolve_natively(model: ir.Model) -> None:
    """The operation takes in the products that LFM2 has before and after its convolution."""
    for node in nodes(model.graph, CONVOLVE):
        add, (x, state, *_), (taps, bias) = Builder(model.graph, node), inputs(node), taps_of(node)
        result, factors = node.outputs[0], {"x": x}
        if (pair := made_by(x, "Mul")) and all(each.shape == x.shape for each in pair):
            factors = {"x": pair[0], "before": pair[1]}
        gated = only_consumer(result, "Mul")
        for gate in made_by(gated, "Mul"):
            if gated is not None and gate is not result and columns_of(gate)[0] is columns_of(factors["x"])[0]:
                result, factors["after"] = gated, gate
                break
        operands = _rows(model.graph) | {"state": state, "taps": add.constant(taps)}
        operands["bias"] = None if bias is None else add.constant(bias)
        settings: dict[str, Any] = {}
        for name, factor in factors.items():
            operands[name], settings[f"{name}_at"] = columns_of(factor)
        convolved, successor = add_operation(add, "convolve", operands, OUTPUTS, **settings)
        replace(result, convolved)
        replace(node.outputs[1], successor)


def recur_natively(model: ir.Model) -> None:
    for node in [node for node in nodes(model.graph, RECUR) if size(node.outputs[1], 3) % GROUP == 0]:
        operands = dict(zip(("query", "key", "value", "decay", "state", "rate"), inputs(node), strict=False))
        results = add_operation(Builder(model.graph, node), "recur", {**_rows(model.graph), **operands}, OUTPUTS)
        for old, new in zip(node.outputs, results, strict=True):
            replace(old, new)

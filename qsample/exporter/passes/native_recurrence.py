"""A hybrid's recurrences as steps of the native kernels, which take a token at a time and update the state in place."""

from typing import Any

import onnx_ir as ir

from qsample.exporter.passes.chains import add_step, columns_of
from qsample.exporter.passes.editing import (
    Builder,
    graph_input,
    inputs,
    made_by,
    nodes,
    only_consumer,
    prune,
    replace,
    size,
)
from qsample.exporter.passes.recurrence import taps_of
from qsample.kernels import GROUP
from qsample.nn.recurrence import CONVOLVE, RECUR

OUTPUTS = ("out", "state_out")


def _rows(graph: ir.Graph) -> dict[str, ir.Value | None]:
    return {name: graph_input(graph, name) for name in ("start_position", "num_tokens")}


def convolve_natively(model: ir.Model) -> int:
    """With the gates that LFM2 has before and after it."""
    found = nodes(model.graph, CONVOLVE)
    for node in found:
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
        convolved, successor = add_step(add, "convolve", operands, OUTPUTS, **settings)
        replace(result, convolved)
        replace(node.outputs[1], successor)
    prune(model)
    return len(found)


def recur_natively(model: ir.Model) -> int:
    found = [node for node in nodes(model.graph, RECUR) if size(node.outputs[1], 3) % GROUP == 0]
    for node in found:
        operands = dict(zip(("query", "key", "value", "decay", "state", "rate"), inputs(node), strict=False))
        results = add_step(Builder(model.graph, node), "recur", {**_rows(model.graph), **operands}, OUTPUTS)
        for old, new in zip(node.outputs, results, strict=True):
            replace(old, new)
    prune(model)
    return len(found)

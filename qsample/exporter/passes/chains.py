"""Steps for the native kernels, and the `Chain` nodes that run them (see docs/native.md)."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from qsample.exporter.passes.editing import Builder, attribute, constant, inputs, made_by, prune, replace, size
from qsample.kernels import DOMAIN

STEP = "Step"  # stands for one step until it is chained
_NAMES = "qsample.names"  # in such a node's `meta`: those of its inputs, and those of its outputs


def add_step(
    add: Builder, kind: str, operands: Mapping[str, ir.Value | None], outputs: Sequence[str] = ("out",), **settings: Any
) -> Sequence[ir.Value]:
    given = {name: value for name, value in operands.items() if value is not None}
    results = add.many(STEP, len(outputs), *given.values(), domain=DOMAIN, kind=kind, **settings)
    node = results[0].producer()
    assert node is not None
    node.meta[_NAMES] = list(given), list(outputs)
    return results


def columns_of(value: ir.Value) -> tuple[ir.Value, int]:
    """The value that `value` is a run of columns of, and the first of them. That may be `value` itself."""
    node, rank = value.producer(), len(value.shape or ())
    if node is not None and node.op_type == "Split" and attribute(value, "axis") in (-1, rank - 1):
        earlier = node.outputs[: value.index()]
        if all(each.shape is not None for each in earlier):
            return inputs(node)[0], sum(size(each, -1) for each in earlier)
    if len(given := made_by(value, "Slice")) >= 4:
        (start, _, axes, *steps) = map(constant, given[1:])
        if axes in ([-1], [rank - 1]) and steps in ([], [[1]]) and start and start[0] >= 0:
            return given[0], start[0]
    return value, 0


def chain_steps(model: ir.Model) -> int:
    """A chain ends where a stock node needs one of its results, or a step needs its state. Counts the chains."""
    graph = model.graph
    graph.sort()
    chains: list[dict[ir.Node, None]] = [{}]
    for node in graph:
        is_step = node.op_type == STEP
        if any(value.producer() in chains[-1] and (value.index() or not is_step) for value in inputs(node)):
            chains.append({})
        if is_step:
            chains[-1][node] = None
    chains = [chain for chain in chains if chain]
    for chain in chains:
        _merge(graph, list(chain))
    graph.sort()
    prune(model)
    return len(chains)


def _merge(graph: ir.Graph, steps: list[ir.Node]) -> None:
    inside = set(steps)
    read = (value for step in steps for value in inputs(step))
    given = list(dict.fromkeys(value for value in read if value.producer() not in inside))
    numbers = {value: number for number, value in enumerate([*given, *(step.outputs[0] for step in steps)])}

    leaving: list[ir.Value] = []
    attributes: dict[str, Any] = {"steps": len(steps)}
    for index, step in enumerate(steps):
        input_names, output_names = step.meta[_NAMES]
        own = {name: each.value for name, each in step.attributes.items()}
        own |= {name: numbers[value] for name, value in zip(input_names, inputs(step), strict=True)}
        for name, value in zip(output_names, step.outputs, strict=True):
            if value.is_graph_output() or not inside.issuperset(value.consumers()):
                own[name] = len(leaving)
                leaving.append(value)
        attributes |= {f"{index}.{name}": value for name, value in own.items()}

    *results, _scratch = Builder(graph, steps[-1]).many("Chain", len(leaving) + 1, *given, domain=DOMAIN, **attributes)
    for step in steps:
        for place in range(len(step.inputs)):
            step.replace_input_with(place, None)
    for old, new in zip(leaving, results, strict=True):
        replace(old, new)
    graph.remove(steps, safe=True)

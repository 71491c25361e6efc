"""The operations of the native kernels, and the `Chain` nodes that run them (see docs/targets/native.md)."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from qsample.exporter.editing import UNPICKED, Builder, graph_input, inputs, replace
from qsample.kernels import DOMAIN

OPERATION = "Operation"  # stands for one operation until it is chained
_NAMES = "qsample.names"  # in such a node's `meta`: those of its inputs, and those of its outputs


def add_operation(
    add: Builder, kind: str, operands: Mapping[str, ir.Value | None], outputs: Sequence[str] = ("out",), **settings: Any
) -> Sequence[ir.Value]:
    given = {name: value for name, value in operands.items() if value is not None}
    results = add.many(OPERATION, len(outputs), *given.values(), domain=DOMAIN, kind=kind, **settings)
    node = results[0].producer()
    assert node is not None
    node.meta[_NAMES] = list(given), list(outputs)
    return results


def names_of(operation: ir.Node) -> tuple[list[str], list[str]]:
    """The names of an operation's inputs, and those of its outputs."""
    return operation.meta[_NAMES]


def slot_operands(graph: ir.Graph) -> dict[str, ir.Value | None]:
    """The operands that tell an operation with state where each slot is, and how many of its tokens are real."""
    return {name: graph_input(graph, name) for name in ("start_position", "num_tokens")}


def chain_operations(model: ir.Model) -> None:
    """A chain ends where a stock node needs one of its results, or an operation needs its state."""
    graph = model.graph
    graph.sort()
    chains: list[dict[ir.Node, None]] = [{}]
    for node in graph:
        is_operation = node.op_type == OPERATION
        if any(value.producer() in chains[-1] and (value.index() or not is_operation) for value in inputs(node)):
            chains.append({})
        if is_operation:
            chains[-1][node] = None
    chains = [chain for chain in chains if chain]
    for chain in chains:
        _merge(graph, list(chain))
    graph.sort()


def _merge(graph: ir.Graph, operations: list[ir.Node]) -> None:
    inside = set(operations)
    read = (value for operation in operations for value in inputs(operation))
    given = list(dict.fromkeys(value for value in read if value.producer() not in inside))
    numbers = {
        value: number for number, value in enumerate([*given, *(operation.outputs[0] for operation in operations)])
    }

    leaving: list[ir.Value] = []
    attributes: dict[str, Any] = {"steps": len(operations)}
    for index, operation in enumerate(operations):
        input_names, output_names = names_of(operation)
        own = {name: each.value for name, each in operation.attributes.items()}
        own |= {name: numbers[value] for name, value in zip(input_names, inputs(operation), strict=True)}
        for name, value in zip(output_names, operation.outputs, strict=True):
            is_named = value.is_graph_output() or str(value.name).startswith(UNPICKED)
            if is_named or not inside.issuperset(value.consumers()):
                own[name] = len(leaving)
                leaving.append(value)
        attributes |= {f"{index}.{name}": value for name, value in own.items()}

    add = Builder(graph, operations[-1])
    *results, _scratch = add.many("Chain", len(leaving) + 1, *given, domain=DOMAIN, **attributes)
    for operation in operations:
        for place in range(len(operation.inputs)):
            operation.replace_input_with(place, None)
    for old, new in zip(leaving, results, strict=True):
        replace(old, new)
    graph.remove(operations, safe=True)

"""Compute on [B, N] where the sampler has [B, 1, N], as it does without drafts.

Its inputs and its state lack that axis, so most of its reshaping is there only to add the axis or to take it away.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, constant, inputs, replace

_VIEWS = {"Reshape", "Squeeze", "Unsqueeze"}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg", "Exp", "Log", "Cast", "Where", "IsNaN"),
    *("And", "Or", "Not", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
}
# By operator: how many of its first inputs are data, and the input that lists its axes if no attribute does.
_ALONG_AXES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(["ReduceSum", "ReduceMin", "ReduceMax", "CumSum", "Unsqueeze"], (1, 1)),
    **dict.fromkeys(["TopK", "Split"], (1, None)),
    **dict.fromkeys(["Concat", "GatherElements"], (None, None)),
    "Slice": (1, 3),
}


def drop_unit_axis(model: ir.Model) -> None:
    graph = model.graph
    flat: dict[ir.Value, ir.Value] = {}  # each value with the axis, and its twin without

    for node in list(graph):
        add, source, result = Builder(graph, node), node.inputs[0], node.outputs[0]
        assert source is not None
        if node.op_type in _VIEWS and source in flat and _rest(result, 1) == _rest(source, 2):
            replace(result, flat[source])
        elif not _has_axis(result):
            continue
        elif node.op_type in _VIEWS and _rest(source, 1) == _rest(result, 2):
            flat[result] = source
        elif (rewritten := _without_axis(node)) is not None:
            places, given, attributes = rewritten
            for place in places:
                if given[place] not in flat:
                    flat[given[place]] = add("Squeeze", given[place], [1])
                given[place] = flat[given[place]]
            twins = add.many(node.op_type, len(node.outputs), *given, **attributes)
            for old, twin in zip(node.outputs, twins, strict=True):
                restored = add("Unsqueeze", twin, [1])
                replace(old, restored)
                flat[restored] = twin


def _has_axis(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) >= 3 and value.shape[1] == 1


def _rest(value: ir.Value, start: int) -> object:
    """A value's shape from axis `start` on, or an object that equals no other if part of the shape is unknown."""
    if value.shape is None or value.shape.has_unknown_dim():
        return object()
    return value.shape[start:]


def _without_axis(node: ir.Node) -> tuple[list[int], list[Any], dict[str, Any]] | None:
    """The places of the inputs that lose the axis, and the node's new inputs and attributes. None if it cannot."""
    given: list[Any] = inputs(node)
    attributes: dict[str, Any] = dict(node.attributes)
    if any(value.shape is None for value in given):
        return None
    if node.op_type in _ELEMENTWISE:
        rank = max(len(value.shape) for value in given)
        places = [place for place, value in enumerate(given) if len(value.shape) > rank - 2]  # the rest broadcast
        if any(len(given[place].shape) != rank for place in places):
            return None
    elif node.op_type == "Gather" and not node.attributes.get_int("axis", 0):
        places = [1]
    elif node.op_type in _ALONG_AXES:
        count, axes_place = _ALONG_AXES[node.op_type]
        places = list(range(len(given))[:count])
        default = -1 if node.op_type == "TopK" else 0
        axes = node.attributes.get_int("axis", default) if axes_place is None else constant(given[axes_place])
        axes = np.asarray(axes)
        axes = np.where(axes < 0, axes + len(given[0].shape) + (node.op_type == "Unsqueeze"), axes)
        if np.any(axes < 2):
            return None
        if axes_place is None:
            attributes["axis"] = int(axes) - 1
        else:
            given[axes_place] = axes - 1
    else:
        return None
    return (places, given, attributes) if all(_has_axis(given[place]) for place in places) else None

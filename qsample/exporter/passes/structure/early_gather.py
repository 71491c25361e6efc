"""Pick the sampled positions as early as possible.

After the last attention no position depends on another, so the rest of that layer need not run on a whole prompt.
"""

import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, inputs, made_by, replace, size
from qsample.exporter.passes.weights.linears import LINEAR
from qsample.nn.collectives import ALL_GATHER, ALL_REDUCE
from qsample.nn.lm import PICK
from qsample.nn.markers import GATE, NORM
from qsample.nn.recurrence import CONVOLVE

_BY_POSITION = {LINEAR, NORM, GATE, ALL_REDUCE, ALL_GATHER, "Add", "Mul", "Div", "Tanh", "Relu", "Cast"}


def gather_early(model: ir.Model) -> None:
    graph = model.graph
    (pick,) = (node for node in graph if PICK in node.metadata_props)
    hidden, index = inputs(pick)
    moved = {pick}
    for node in reversed(list(graph)[: graph.index(pick)]):
        users = {user for value in node.outputs for user in value.consumers()}
        if users and users <= moved and _acts_by_position(node, hidden):
            moved.add(node)
    moved.remove(pick)
    if not any(node.op_type == LINEAR for node in moved):
        return

    positions, picked_shape = made_by(index, "Expand")[0], pick.outputs[0].shape  # [B, T, 1], [B, T, width]
    assert picked_shape is not None
    add, picked = Builder(graph, pick), {}
    for node in [node for node in graph if node in moved]:
        for place, value in enumerate(inputs(node)):
            if value.producer() not in moved and _has_positions(value, hidden):
                if value not in picked:
                    widened = add("Expand", positions, [1, 1, size(value, 2)])
                    picked[value] = add("GatherElements", value, widened, axis=1)
                    picked[value].producer().metadata_props[PICK] = ""  # type: ignore[union-attr]
                    picked[value].type = value.type
                    picked[value].shape = ir.Shape([*picked_shape[:2], size(value, 2)])
                node.replace_input_with(place, picked[value])
    for value in (value for node in moved for value in node.outputs):
        value.shape = ir.Shape([*picked_shape[:2], size(value, 2)])
    replace(pick.outputs[0], hidden)
    graph.sort()


def _has_positions(value: ir.Value, like: ir.Value) -> bool:
    shape = value.shape
    assert like.shape is not None
    return shape is not None and len(shape) == 3 and shape[:2] == like.shape[:2] and isinstance(shape[2], int)


def _acts_by_position(node: ir.Node, like: ir.Value) -> bool:
    if not all(_has_positions(value, like) and not value.is_graph_output() for value in node.outputs):
        return False
    if not all(value.is_initializer() or _has_positions(value, like) for value in inputs(node)):
        return False
    if any(made_by(value, CONVOLVE) for value in inputs(node)):  # the native convolution takes its gate in
        return False
    if node.op_type == "Split":
        return attribute(node.outputs[0], "axis") in (-1, 2)
    return node.op_type in _BY_POSITION

"""The end of a model, after it has picked the positions to sample, as a graph of its own that takes every position.

A step then costs no more than it did, and only that end, which is mostly the head, is loaded again to score a prompt.
"""

import onnx_ir as ir

from qsample.exporter.editing import UNPICKED, Builder, inputs, prune
from qsample.nn.lm import PICK

_HIDDEN_STATES = "hidden_states"


def name_unpicked(model: ir.Model) -> None:
    """Name the tensors that are picked from, unless the model has them as an output already."""
    if _has_hidden_states(model):
        return
    for index, pick in enumerate(_picks(model)):
        inputs(pick)[0].name = f"{UNPICKED}{index}"


def after_picks(decoder: ir.Model) -> ir.Model:
    """The end of `decoder` as a graph of its own. It keeps the inputs, unread, for passes that look at them."""
    model = decoder.clone()
    graph, is_output = model.graph, _has_hidden_states(model)
    del graph.outputs[1:]
    sequence = None
    for pick in _picks(model):
        source = inputs(pick)[0]
        assert source.shape is not None and source.dtype is not None
        name, dtype = (_HIDDEN_STATES, ir.DataType.FLOAT) if is_output else (source.name, source.dtype)
        given = read = ir.val(name, dtype, source.shape.copy())
        graph.inputs.append(given)
        if dtype != source.dtype:
            read = Builder(graph, pick)("Cast", given, to=int(source.dtype))
        pick.outputs[0].replace_all_uses_with(read)
        sequence = source.shape[1]
    prune(model)
    for value in (value for node in graph for value in node.outputs):
        if value.shape is not None and len(value.shape) == 3:
            value.shape = ir.Shape([value.shape[0], sequence, value.shape[2]])
    return model


def drop_unread_inputs(model: ir.Model) -> None:
    for value in [value for value in model.graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)


def _picks(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if PICK in node.metadata_props]


def _has_hidden_states(model: ir.Model) -> bool:
    return any(value.name == _HIDDEN_STATES for value in model.graph.outputs)

"""Split a model into pipeline stages: choose each one's layers, and cut its part out of the traced graph."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qsample.errors import ParameterError
from qsample.exporter.passes.editing import Builder, count_rows_by_ids, inputs, nodes, prune, replace
from qsample.exporter.repeats import layers_of
from qsample.signature import STAGE_INPUT, STAGE_OUTPUT

BOUNDARY = "Boundary"  # marks the hidden state on its way into a stage
MAX_SHARE = 1.275  # a stage may hold up to this multiple of an even share of the weights, for the sake of speed
_LONG_REACH = ("num_kv_shared_layers", "hidden_size_per_layer_input")


def check_stages(config: Any, count: int) -> None:
    if count > config.num_hidden_layers:
        message = f"pipeline_parallel must be at most the model's {config.num_hidden_layers} layers, got {count}"
        raise ParameterError(message, field="pipeline_parallel")
    if count > 1 and any(getattr(config, name, 0) for name in _LONG_REACH):
        message = "pipeline_parallel hands on only the hidden state, and this model's layers share more than that"
        raise ParameterError(message, field="pipeline_parallel")


def first_layers(model: Any, count: int) -> list[int]:
    """The first layer of each later stage, chosen to make the slowest stage fast unless one would hold too much.

    A stage's time goes by the weights that it multiplies by. The first also holds the embedding table.
    """
    layers = [sum(each.numel() for each in layer.parameters()) for layer in layers_of(model)]
    table, head = (module.weight.numel() for module in (model.get_input_embeddings(), model.get_output_embeddings()))
    allowed = MAX_SHARE * (table + sum(layers) + head) / count  # a tied table is at both ends

    def cost(start: int, stop: int) -> tuple[float, float]:
        work = sum(layers[start:stop]) + head * (stop == len(layers))
        return max(work + table * (start == 0), allowed), work

    @cache
    def best(start: int, stages: int) -> tuple[tuple[float, float], list[int]]:
        if stages == 1:
            return cost(start, len(layers)), []
        choices = []
        for stop in range(start + 1, len(layers) - stages + 2):
            (held, work), ((most_held, most_work), firsts) = cost(start, stop), best(stop, stages - 1)
            choices.append(((max(held, most_held), max(work, most_work)), [stop, *firsts]))
        return min(choices)

    return best(0, count)[1]


@contextmanager
def marking_stages(model: Any, firsts: Sequence[int]) -> Iterator[None]:
    def mark(_layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden, *rest = args
        if torch.onnx.is_in_onnx_export():
            hidden = torch.onnx.ops.symbolic(f"qsample::{BOUNDARY}", (hidden,), dtype=hidden.dtype, shape=hidden.shape)
        return hidden, *rest

    with ExitStack() as hooks:
        for first in firsts:
            hooks.enter_context(layers_of(model)[first].register_forward_pre_hook(mark))
        yield


def cut_stage(decoder: ir.Model, stage: int) -> ir.Model:
    """Cut out one stage's graph, unread inputs and all. Its first output is `stage_output`, or the last's `logits`."""
    model = decoder.clone()
    graph, boundaries = model.graph, nodes(model.graph, BOUNDARY)
    count_rows_by_ids(graph)
    start, end = ([None, *boundaries, None])[stage : stage + 2]
    place = {node: index for index, node in enumerate(graph)}
    own = range(place[start] if start else 0, place[end] if end else len(graph))
    for value in [value for value in graph.outputs if place[value.producer()] not in own]:  # type: ignore[index]
        graph.outputs.remove(value)
    # Each Identity keeps a pass that drops the Cast from renaming an input or an output.
    if end is not None:
        add, hidden = Builder(graph, end), inputs(end)[0]
        output = add("Identity", add("Cast", hidden, to=int(ir.DataType.FLOAT)))
        output.name, output.type, output.shape = STAGE_OUTPUT, ir.TensorType(ir.DataType.FLOAT), hidden.shape
        graph.outputs.insert(0, output)
    if start is not None:
        add, hidden = Builder(graph, start), start.outputs[0]
        graph.inputs.append(given := ir.val(STAGE_INPUT, ir.DataType.FLOAT, hidden.shape))
        replace(hidden, add("Identity", add("Cast", given, to=int(hidden.dtype or 0))))
    prune(model)
    return model

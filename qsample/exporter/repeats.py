"""Trace each kind of layer once, and copy its nodes for the others.

Tracing with dynamic shapes takes about two seconds a layer, and a model has few kinds. Two layers are of one kind when
an eager run shows them making the same operator calls with the same constants on the same shapes. While tracing, the
first of a kind runs between two marker nodes, and each later one is a single marker, which `expand_repeats` fills in.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from qsample.exporter.editing import MODULE, inputs, nodes, prune, replace
from qsample.nn.lm import Decoder
from qsample.nn.step import running_step


def layers_of(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList) and len(m) == count)
    return next(lists, nn.ModuleList())


def layer_paths(decoder: Decoder) -> list[str]:
    """The path of each layer within the transformers model."""
    paths = {module: path for path, module in decoder.model.named_modules()}
    return [paths[layer] for layer in layers_of(decoder.model)]


@contextmanager
def _wrapped(layers: nn.ModuleList, wrapper: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            stack.enter_context(patch.object(layer, "forward", functools.partial(wrapper, index, layer.forward)))
        yield


def _tensors(layer: nn.Module, args: Any) -> list[Tensor]:
    """The tensors in which two layers of one kind differ: the hidden state, and the weights."""
    return [args[0], *layer.parameters(), *layer.buffers()]


class _Calls(TorchDispatchMode):
    """Logs operator calls. A tensor is named by where it came from, so equal logs mean equal wiring."""

    def __init__(self, own: list[Tensor]) -> None:
        super().__init__()
        self.log: list[str] = []
        self._seen = {id(tensor): (f"own {i}", tensor) for i, tensor in enumerate(own)}

    def name(self, tensor: Tensor) -> str:
        # Anything else, such as a rotary table or another layer's keys, must be the very same tensor.
        label, _ = self._seen.setdefault(id(tensor), (f"shared {id(tensor)}", tensor))
        return f"{label} {tensor.dtype} {tuple(tensor.shape)}"

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.log.append(repr((function, pytree.tree_map_only(Tensor, self.name, (args, kwargs)))))
        result = function(*args, **(kwargs or {}))
        for i, leaf in enumerate(pytree.tree_leaves(result)):
            if isinstance(leaf, Tensor):
                self._seen[id(leaf)] = (f"made {len(self.log)}.{i}", leaf)
        return result


def first_of_kind(decoder: Decoder) -> tuple[list[int], list[list[Any]]]:
    """For each layer, the first one that computes the same function of its weights, and its claims on the state."""
    layers, logs, calls = layers_of(decoder.model), [], []
    claims: list[list[Any]] = []

    def observe(index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        step = running_step()
        before = len(step.met)
        # A layer that could hand something to a later one, through a container or an object, is traced itself.
        plain = args and all(isinstance(x, Tensor | tuple | bool | None) for x in [*args, *kwargs.values()])
        if not plain:
            logs.append([str(index)])
            claims.append([])
            return forward(*args, **kwargs)
        with _Calls(_tensors(layers[index], args)) as log:
            result = forward(*args, **kwargs)
        calls.append(log)  # keeps its tensors alive, so that no id is reused
        claims.append(step.met[before:])
        logs.append([*log.log, log.name(result), repr(claims[-1])] if isinstance(result, Tensor) else [str(index)])
        return result

    with _wrapped(layers, observe):
        decoder.probe()
    return [logs.index(log) for log in logs], claims


@contextmanager
def marking_repeats(decoder: Decoder) -> Iterator[None]:
    layers, (kinds, claims) = layers_of(decoder.model), first_of_kind(decoder)

    def marker(name: str, index: int, given: list[Tensor], like: list[Tensor]) -> list[Tensor]:
        shapes, dtypes = [x.shape for x in like], [x.dtype for x in like]
        place: dict[str, Any] = {"kind": kinds[index], "layer": index}
        return list(torch.onnx.ops.symbolic_multi_out(f"qsample::{name}", given, place, shapes=shapes, dtypes=dtypes))

    def mark(index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        if kinds.count(kinds[index]) == 1:
            return forward(*args, **kwargs)
        step = running_step()
        own = slice(step.claimed, step.claimed + sum(kind.tensors for kind, _ in claims[index]))
        hidden, *weights = _tensors(layers[index], args)
        flowing = [hidden, *step.state[own]]
        if kinds[index] == index:
            hidden, *step.state[own] = marker("Enter", index, flowing + weights, flowing)
            flowing = [forward(hidden, *args[1:], **kwargs), *step.state[own]]
            hidden, *step.state[own] = marker("Leave", index, flowing, flowing)
        else:
            step.met += claims[index]
            hidden, *step.state[own] = marker("Repeat", index, flowing + weights, flowing)
        return hidden

    with _wrapped(layers, mark):
        yield


def expand_repeats(model: ir.Model, paths: list[str]) -> None:
    graph = model.graph
    enter, leave = ({node.attributes["kind"].value: node for node in nodes(graph, name)} for name in ("Enter", "Leave"))
    bodies = {kind: list(graph)[graph.index(enter[kind]) + 1 : graph.index(leave[kind])] for kind in enter}
    for number, repeat in enumerate(nodes(graph, "Repeat")):
        kind, layer = (repeat.attributes[name].value for name in ("kind", "layer"))
        theirs = [*enter[kind].outputs, *inputs(enter[kind])[len(repeat.outputs) :]]
        ours: dict[Any, Any] = dict(zip(theirs, repeat.inputs, strict=True))
        for node in bodies[kind]:
            if any(value in ours for value in node.inputs):  # the rest, masks and constants, is shared
                made = [ir.Value(name=f"{v.name}.repeat{number}", type=v.type, shape=v.shape) for v in node.outputs]
                copy = ir.Node(
                    node.domain,
                    node.op_type,
                    [ours.get(value, value) for value in node.inputs],
                    list(node.attributes.values()),
                    outputs=made,
                    name=f"{node.name}.repeat{number}",
                    metadata_props=dict(node.metadata_props),
                )
                copy.metadata_props[MODULE] = node.metadata_props[MODULE].replace(paths[kind], paths[layer], 1)
                graph.insert_before(repeat, copy)
                ours.update(zip(node.outputs, made, strict=True))
        for result, original in zip(repeat.outputs, leave[kind].inputs, strict=True):
            replace(result, ours[original])
    for node in [*enter.values(), *leave.values()]:
        for result, given in zip(node.outputs, inputs(node), strict=False):
            replace(result, given)
    prune(model)

"""Caches that cost less than `model.onnx`'s: one for the layers that share keys, and a ring for a window."""

from collections.abc import Callable
from dataclasses import replace as changed
from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.bundle.layout import ring_length
from qsample.exporter.editing import Builder, capacity, columns, graph_input, inputs, nodes, size
from qsample.exporter.passes.attention.parts import RING, Attended
from qsample.kernels import SEGMENT
from qsample.nn.attention import CHUNKED, WINDOW
from qsample.signature import MAX_CHUNK, MAX_DRAFTS, Port, Signature

COPIED = "qsample.copied"  # marks a cache whose successor needs a buffer of its own
LONG = 4  # rings in a cache, from which on one is worth the copies of a runtime that cannot write it in place


def share_caches(model: ir.Model) -> None:
    graph = model.graph
    first_writes: dict[ir.Value, ir.Node] = {}
    for write in nodes(graph, "TensorScatter"):
        (old, new, _), written = inputs(write), write.outputs[0]
        first = first_writes.setdefault(new, write)
        if first is not write:
            graph.outputs.remove(written)
            written.replace_all_uses_with(first.outputs[0])
            old.replace_all_uses_with(inputs(first)[0])
            graph.inputs.remove(old)


def wrap_caches(model: ir.Model) -> None:
    """Make a window's cache a ring, with room for a runtime that writes padding like any token."""
    _wrap(model, 64, MAX_CHUNK, lambda length: length < capacity(model))


def wrap_long_caches(model: ir.Model) -> None:
    _wrap(model, 64, MAX_CHUNK, lambda length: LONG * length <= capacity(model))
    for value in model.graph.inputs:
        if RING in value.metadata_props:
            value.metadata_props[COPIED] = ""


def wrap_caches_natively(model: ir.Model) -> None:
    """Make a window's cache a ring for the native kernels, which write only rejected drafts past a row's end."""
    _wrap(model, SEGMENT, MAX_DRAFTS, lambda length: length < capacity(model))


def _wrap(model: ir.Model, granule: int, overshoot: int, is_worth: Callable[[int], bool]) -> None:
    graph = model.graph
    mask = cache(lambda *form: _ring_mask(Builder(graph, graph[0]), *form))
    for node in nodes(graph, "Attention"):
        window, operands = int(node.metadata_props[WINDOW]), Attended.of(node)
        length = ring_length(window, granule)
        if not window or not is_worth(length):
            continue
        for written in (operands.keys, operands.values):
            write = written.producer()
            assert write is not None and written.shape is not None
            write.attributes["mode"] = ir.AttrString("mode", "circular")
            ring = inputs(write)[0]
            ring.shape = written.shape = ir.Shape([*written.shape[:2], length, written.shape[3]])
            ring.metadata_props[RING] = str(length - window - overshoot)
        node.replace_input_with(3, mask(window, length, CHUNKED in node.metadata_props))
        node.metadata_props[RING] = ""


def _ring_mask(add: Builder, window: int, length: int, is_chunked: bool) -> ir.Value:
    """The mask [B, 1, S, length] of a ring, which has room for a step's later tokens outside any window."""
    position = add("Unsqueeze", add("Add", graph_input(add.graph, "start_position"), columns(add)), [1, 3])
    newest, entry = remainder(add, position, length), np.arange(length, dtype=np.int32)
    earlier = remainder(add, position, window) if is_chunked else add("Min", position, np.int32(window - 1))
    oldest = add("Sub", newest, earlier)  # negative where the window goes round the end
    is_recent = add("And", add("LessOrEqual", entry, newest), add("GreaterOrEqual", entry, oldest))
    return add("Or", is_recent, add("GreaterOrEqual", entry - np.int32(length), oldest))


def remainder(add: Builder, x: ir.Value, divisor: int) -> ir.Value:
    """The remainder of int32 `x`, without `Mod`: WebGPU has none for that type, and Qualcomm's is wrong."""
    return add("Sub", x, add("Mul", add("Div", x, np.int32(divisor)), np.int32(divisor)))


def with_caches_of(model: ir.Model, standard: Signature) -> Signature:
    """What these passes have left of the caches in `standard`."""
    given = {value.name: value for value in model.graph.inputs}

    def own(port: Port) -> Port:
        value = given[port.name]
        if RING not in value.metadata_props:
            return port
        alias = "cpu" if COPIED in value.metadata_props else port.alias
        shape = (*port.shape[:2], size(value, 2), port.shape[3])
        return changed(port, shape=shape, alias=alias, ring=int(value.metadata_props[RING]))

    return changed(standard, state=tuple(own(port) for port in standard.state if port.name in given))

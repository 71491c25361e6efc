"""Put OpenVINO's paged attention, which costs by the live length and writes its caches in place, into a graph.

The operator has no ONNX form. So the `openvino` target's file spells attention out, and names the tensors around it.
A slot owns a fixed run of blocks, so there is nothing to allocate, and a range of slots is a range of blocks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qsample.bundle.layout import ring_length
from qsample.signature import BATCH, MAX_CHUNK, Port, Role

BLOCK = 32  # the positions in a block of a cache: the only size that the CPU's kernel takes


class Names(NamedTuple):
    """The names of one attention layer's tensors. All but the scale are [B * S, heads * head size], after rotation."""

    query: str
    key: str
    value: str
    scale: str
    result: str

    @classmethod
    def beside(cls, key_cache: str) -> "Names":
        return cls(*(f"{key_cache}.attention.{field}" for field in cls._fields))


def _in_blocks(port: Port) -> Port:
    """Lay a cache out as [B, blocks, heads, BLOCK, head size]. Its time axis counts blocks, and it has no output."""
    _, heads, length, size = port.shape
    if port.window and (ring := ring_length(port.window, BLOCK) + BLOCK) < int(length):
        length, port = ring, replace(port, ring=ring - BLOCK - port.window - MAX_CHUNK)
    shape = (BATCH, -(-int(length) // BLOCK), heads, BLOCK, size)
    return replace(port, shape=shape, output=None, time_axis=1, time_step=BLOCK)


def page_attention(ov: Any, model: Any, state: Sequence[Port]) -> tuple[Any, list[Port]]:
    """Page each layer whose tensors the target has named, and return the new model and its state."""
    tensors = {name: output for node in model.get_ops() for output in node.outputs() for name in output.get_names()}
    caches = [port for port in state if port.role == Role.CACHE]
    layers = [pair for pair in zip(caches[::2], caches[1::2], strict=True) if Names.beside(pair[0].name).key in tensors]
    if not layers:
        return model, list(state)

    paged = {port.name: _in_blocks(port) for pair in layers for port in pair}
    parameters = {name: ov.opset13.parameter([-1, *paged[name].shape[2:]], np.float32, name=name) for name in paged}
    blocks = -(-int(caches[0].shape[2]) // BLOCK)
    tables = {owned: _table(ov, model, blocks, int(owned)) for owned in {port.shape[1] for port in paged.values()}}
    for keys, values in layers:
        *table, longest = tables[paged[keys.name].shape[1]]
        names = Names.beside(keys.name)
        new = [tensors[name] for name in (names.query, names.key, names.value)]
        pair = [parameters[keys.name], parameters[values.name]]
        result = _attention(ov, [*new, *pair, *table], tensors[names.scale], longest, keys)
        for reader in tensors[names.result].get_target_inputs():
            reader.replace_source_output(result)

    dropped = {port.output for pair in layers for port in pair}
    outputs = [output.get_node() for output in model.outputs if not output.get_names() & dropped]
    inputs = [parameters.get(each.get_friendly_name(), each) for each in model.get_parameters()]
    return ov.Model(outputs, inputs, model.get_friendly_name()), [paged.get(port.name, port) for port in state]


def _table(ov: Any, model: Any, blocks: int, owned: int) -> list[Any]:
    """Each slot's past length, its first token, every slot's blocks, each slot's first block, and the longest length.

    A slot lists `blocks` blocks, going round its own if it has only `owned`. Padding is written like any token.
    """
    ops, zero, one, flat = ov.opset13, np.int32(0), np.int32(1), np.array([-1], np.int32)
    shape = ops.shape_of(model.input("input_ids"), "i32")
    count, width = (ops.gather(shape, axis, zero) for axis in (zero, one))
    edges = ops.range(zero, ops.add(count, one), one, "i32")  # [B + 1]
    start = ops.reshape(model.input("start_position"), flat, False)
    firsts = ops.unsqueeze(ops.range(zero, ops.multiply(count, np.int32(owned)), np.int32(owned), "i32"), one)
    every_block = ops.reshape(ops.add(firsts, np.arange(blocks, dtype=np.int32) % owned), flat, False)
    longest = ops.add(ops.reduce_max(start, zero), width)
    return [start, ops.multiply(edges, width), every_block, ops.multiply(edges, np.int32(blocks)), longest]


def _attention(ov: Any, leading: list[Any], scale: Any, longest: Any, cache: Port) -> Any:
    """Make a paged attention node with the inputs of OpenVINO 2026.5. Those of unused features are left empty."""
    zero, integers, floats = np.int32(0), np.zeros(0, np.int32), np.zeros(0, np.float32)
    given = [
        *leading,
        scale,
        np.int32(cache.window or 0),
        floats,  # ALiBi's slopes
        longest,
        integers,  # the window over which attention scores are output
        *(integers, integers, floats),  # the rotation of blocks after an eviction
        *(floats, zero, zero),  # XAttention
        np.zeros((0, 0, 0, 0), np.float32),  # sinks
        *(zero, integers, integers, integers),  # adaptive eviction
        integers,  # token types
        *(np.zeros(0, np.uint8), integers),  # a mask among the new tokens
    ]
    nodes = [ov.opset13.constant(each) if isinstance(each, np.ndarray | np.generic) else each for each in given]
    node = ov.op._PagedAttentionExtension([each if isinstance(each, ov.Output) else each.output(0) for each in nodes])
    _, heads, _, size = cache.shape
    for kind in "kv":
        node.get_rt_info()[f"num_{kind}_heads"] = heads
        node.get_rt_info()[f"{kind}_head_size"] = size
    return node.output(0)

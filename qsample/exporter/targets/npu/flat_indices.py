"""Index a flattened tensor with `Gather` and `ScatterND`, in a graph whose shapes are all static.

On Qualcomm's NPU `GatherElements` of floats wraps its index at 65,536, `ScatterElements` writes to the wrong places,
and there is no `TensorScatter`. Intel's compiler fails on a large `ScatterElements`.
"""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, inputs, made_by, nodes, replace_node, to_rewrite
from qsample.exporter.passes.attention.cache_writes import is_circular
from qsample.exporter.passes.attention.smaller_caches import remainder


def flatten_gathers(model: ir.Model) -> None:
    for node in [node for node in nodes(model.graph, "GatherElements") if _is_along_last_axis(node)]:
        add, (data, index) = Builder(model.graph, node), inputs(node)
        replace_node(node, add("Gather", add("Reshape", data, [-1]), _flat_index(add, data, index)))


def flatten_scatters(model: ir.Model) -> None:
    for node in [node for node in nodes(model.graph, "ScatterElements") if _is_along_last_axis(node)]:
        add, (data, index, updates) = Builder(model.graph, node), inputs(node)
        replace_node(node, _scatter(add, data, _flat_index(add, data, index), updates, entry=[]))


def flatten_cache_writes(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "TensorScatter"):
        cache, new, start = inputs(node)
        slots, heads, length, width = _shape(cache)
        first_entries = np.arange(slots * heads, dtype=np.int32).reshape(slots, heads, 1) * length
        offsets, begin = np.arange(_shape(new)[2], dtype=np.int32), add("Reshape", _int32(add, start), [slots, 1, 1])
        if is_circular(node):
            index = add("Add", remainder(add, add("Add", begin, offsets), length), first_entries + 0 * offsets)
        else:
            index = add("Add", begin, first_entries + offsets)  # [B, heads, S]
        replace_node(node, _scatter(add, cache, index, new, entry=[width]))


def _shape(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None, f"{value.name} has no shape"
    return value.shape.numpy()


def _is_along_last_axis(node: ir.Node) -> bool:
    return attribute(node.outputs[0], "axis") in (-1, len(_shape(inputs(node)[0])) - 1)


def _int32(add: Builder, index: ir.Value) -> ir.Value:
    source, *_ = made_by(index, "Cast") or [index]
    return source if source.dtype == ir.DataType.INT32 else add("Cast", index, to=int(ir.DataType.INT32))


def _flat_index(add: Builder, data: ir.Value, index: ir.Value) -> ir.Value:
    *rows, width = _shape(data)
    starts = np.arange(np.prod(rows, dtype=int), dtype=np.int32).reshape(*rows, 1) * width
    return add("Add", _int32(add, index), starts) if starts.size > 1 else _int32(add, index)


def _scatter(add: Builder, data: ir.Value, index: ir.Value, updates: ir.Value, entry: list[int]) -> ir.Value:
    """Write `updates` into `data`, taken as a flat list of entries of the shape `entry`, at `index`."""
    places = add("Cast", add("Reshape", index, [-1, 1]), to=int(ir.DataType.INT64))
    written = add("ScatterND", add("Reshape", data, [-1, *entry]), places, add("Reshape", updates, [-1, *entry]))
    return add("Reshape", written, _shape(data))

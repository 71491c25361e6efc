"""Keep the standard `Attention`, in the form that TensorRT fuses and can confine to the live part of a cache.

Every node has a mask that says all that it may see, so any runtime attends rightly. When a plan is built,
`backends.tensorrt.plan_attention` finds the causal mask by its name and replaces it by each row's length.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.backends.tensorrt.plan_attention import CAUSAL_MASK, LIVE_LENGTHS
from qsample.exporter.editing import Builder, attribute, inputs, replace, size, step_width, to_rewrite
from qsample.exporter.passes.attention.parts import Attended, needs_its_mask
from qsample.exporter.passes.attention.plain import spell_out
from qsample.exporter.passes.attention.unmasked import scaled_query
from qsample.nn.attention import ATTEND_ALL, WINDOW

# The types and sizes for which tensorrt-rtx 1.7 has a fused attention kernel.
TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
HEAD_SIZES = range(16, 257, 8)
FEWEST_HEADS = 4

WINDOW_PASSES = 3  # gathering a window reads it and writes it, and attention reads it again
INT32, INT64 = int(ir.DataType.INT32), int(ir.DataType.INT64)


def attend_to_live(model: ir.Model) -> None:
    graph = model.graph
    given = {value.name: value for value in graph.inputs}
    first = Builder(graph, graph[0])
    width = first("Cast", step_width(first), to=INT32)  # S
    start = first("Reshape", given["start_position"], [-1])  # [B]

    causal_mask = cache(lambda capacity: _causal_mask(first, start, width, capacity))
    recent = cache(lambda window, capacity: _recent(first, start, width, window, capacity))

    for add, node in to_rewrite(model, "Attention"):
        result, (query, keys, values, mask, sinks) = node.outputs[0], Attended.of(node)
        heads, head_size, kv_heads, capacity = size(query, 1), size(query, 3), size(keys, 1), size(keys, 2)
        if query.dtype not in TYPES or attribute(result, "softcap") or sinks or head_size not in HEAD_SIZES:
            spell_out(add, node)
            continue

        window = int(node.metadata_props[WINDOW]) or capacity
        if window >= capacity:
            mask = causal_mask(capacity)
        elif WINDOW_PASSES * window < capacity and not needs_its_mask(node):
            entries, mask = recent(window, capacity)
            entries = add("Expand", entries, [1, kv_heads, 1, head_size])
            keys, values = (add("GatherElements", each, entries, axis=2) for each in (keys, values))

        # The scale must be 1: TensorRT would apply it to a whole cache, so `plan_attention` takes that product out.
        scaled = add("Mul", add("Cast", query, to=int(ir.DataType.FLOAT)), np.float32(attribute(result, "scale")))
        scaled = add("Cast", scaled, to=int(query.dtype or 0))
        # tensorrt-rtx 1.7 decodes in place only if there are enough heads and they share keys, so repeat the queries.
        times = max(2 if heads == kv_heads else 1, -(-FEWEST_HEADS // heads))
        if times == 1:
            attended = add("Attention", scaled, keys, values, mask, scale=1.0)
        else:
            repeated = add("Gather", scaled, np.arange(heads).repeat(times), axis=1)
            attended = add("Attention", repeated, keys, values, mask, scale=1.0)
            attended = add("Slice", attended, [0], [times * heads], [1], [times])
        replace(result, attended)


def attend_all_fused(model: ir.Model) -> None:
    """Use the standard operator for attention with no mask, where TensorRT has a kernel for it."""
    for add, node in to_rewrite(model, ATTEND_ALL):
        query, keys, values = inputs(node)
        if query.dtype in TYPES and size(query, 3) in HEAD_SIZES:
            replace(node.outputs[0], add("Attention", scaled_query(add, node), keys, values, scale=1.0))


def _positions(add: Builder, start: ir.Value, count: ir.Value) -> ir.Value:
    """The positions [B, 1, count, 1] that count up from each row's `start`."""
    offsets = add("Unsqueeze", add("Range", np.int32(0), count, np.int32(1)), [1])
    return add("Add", add("Reshape", start, [-1, 1, 1, 1]), offsets)


def _causal_mask(add: Builder, start: ir.Value, width: ir.Value, capacity: int) -> ir.Value:
    """The mask [B, 1, S, C], by TensorRT's formula for a lower-right one, so that checking it checks the lengths.

    That formula aligns the last query with the last live key. A row's padding is on its right, so it counts as live.
    """
    lengths = add("Add", start, width)
    positions = _positions(add, add("Sub", lengths, width), width)
    mask = add("LessOrEqual", np.arange(capacity, dtype=np.int32), positions)
    lengths.name, mask.name = LIVE_LENGTHS, CAUSAL_MASK
    return mask


def _recent(add: Builder, start: ir.Value, width: ir.Value, window: int, capacity: int) -> tuple[ir.Value, ir.Value]:
    """The W = window + S - 1 entries that a row's new tokens can see [B, 1, W, 1], and their mask [B, 1, S, W]."""
    oldest = add("Max", add("Sub", start, np.int32(window - 1)), np.int32(0))
    entries = _positions(add, oldest, add("Add", width, np.int32(window - 1)))
    age = add("Sub", _positions(add, start, width), add("Transpose", entries, perm=[0, 1, 3, 2]))
    mask = add("And", add("GreaterOrEqual", age, np.int32(0)), add("Less", age, np.int32(window)))
    return add("Cast", add("Min", entries, np.int32(capacity - 1)), to=INT64), mask

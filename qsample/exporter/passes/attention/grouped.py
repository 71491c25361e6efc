"""Replace TensorScatter and Attention by ONNX Runtime's GroupQueryAttention.

The standard operator costs by the cache's capacity there; this one costs by the tokens that are live.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import MICROSOFT, Builder, size, step_width, to_rewrite
from qsample.exporter.passes.attention.parts import Attended, needs_its_mask, put_in_place, take_apart


class Lengths(NamedTuple):
    """What the operator is told of the rows. Providers differ in what they accept."""

    last: ir.Value  # seqlens_k [B]: the index of each row's last token
    bound: ir.Value  # total_sequence_length: no row is longer, padding included
    counts: ir.Value | None  # query_seqlens [B]: each row's new tokens


def live_lengths(graph: ir.Graph) -> Lengths:
    given = {value.name: value for value in graph.inputs}
    add = Builder(graph, graph[0])
    start, counts = (add("Reshape", given[name], [-1]) for name in ("start_position", "num_tokens"))
    last = add("Max", add("Sub", add("Add", start, counts), np.int32(1)), np.int32(0))
    width = add("Cast", step_width(add), to=int(ir.DataType.INT32))
    return Lengths(last, add("Add", add("ReduceMax", start, keepdims=0), width), counts)


def group_attention(
    model: ir.Model,
    lengths: Callable[[ir.Graph], Lengths] = live_lengths,
    accepts: Callable[[ir.Node], bool] = lambda node: True,
) -> None:
    graph = model.graph
    last, bound, counts = lengths(graph)
    for add, node in to_rewrite(model, "Attention"):
        width = size(Attended.of(node).query, 3)
        if width % 8 or needs_its_mask(node) or not accepts(node):
            continue
        parts = take_apart(add, node, [] if width % 16 else [width // 2])
        ragged = [] if counts is None else [None, None, Attended.of(node).sinks, *[None] * 4, counts]
        results = add.many(
            "GroupQueryAttention",
            3,
            *(*_packed(parts.projections), *parts.caches, last, bound, *parts.tables, *ragged),
            domain=MICROSOFT,
            num_heads=parts.heads,
            kv_num_heads=parts.kv_heads,
            scale=parts.scale,
            softcap=parts.softcap,
            local_window_size=parts.window or -1,
            do_rotary=int(parts.tables[0] is not None),
        )
        put_in_place(add, node, *results)


def _packed(projections: list[ir.Value]) -> list[ir.Value | None]:
    split = projections[0].producer()
    if split is not None and split.op_type == "Split" and list(split.outputs) == projections:
        return [split.inputs[0], None, None]
    return list(projections)

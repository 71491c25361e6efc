"""Replace TensorScatter and Attention by ONNX Runtime's GroupQueryAttention.

The standard operator costs by the cache's capacity there; this one costs by the tokens that are live.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.attention_parts import Attended, Dismantler, head_width, needs_its_mask
from qsample.exporter.passes.editing import MICROSOFT, Builder, nodes, prune, step_width


class Lengths(NamedTuple):
    """What the operator is told of the rows. Providers differ in what they accept."""

    last: ir.Value  # seqlens_k [B]: the index of each row's last token
    bound: ir.Value  # total_sequence_length: no row is longer, padding included
    counts: ir.Value | None  # query_seqlens [B]: each row's new tokens


def fuse_attention(model: ir.Model) -> int:
    return group_attention(model, live_lengths)


def group_attention(
    model: ir.Model, lengths: Callable[[ir.Graph], Lengths], accepts: Callable[[ir.Node], bool] = lambda node: True
) -> int:
    graph, dismantler = model.graph, Dismantler(model)
    last, bound, counts = lengths(graph)
    found = [node for node in nodes(graph, "Attention") if accepts(node) and not needs_its_mask(node)]
    found = [node for node in found if head_width(node) % 8 == 0]
    for node in found:
        parts = dismantler.take_apart(node, rotates=head_width(node) % 16 == 0)
        ragged = [] if counts is None else [None, None, Attended.of(node).sinks, *[None] * 4, counts]
        results = Builder(graph, node).many(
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
        dismantler.put_in_place(node, *results)
    prune(model)
    return len(found)


def live_lengths(graph: ir.Graph) -> Lengths:
    given = {value.name: value for value in graph.inputs}
    add = Builder(graph, graph[0])
    start, counts = (add("Reshape", given[name], [-1]) for name in ("start_position", "num_tokens"))
    last = add("Max", add("Sub", add("Add", start, counts), np.int32(1)), np.int32(0))
    width = add("Cast", step_width(add), to=int(ir.DataType.INT32))
    return Lengths(last, add("Add", add("ReduceMax", start, keepdims=0), width), counts)


def _packed(projections: list[ir.Value]) -> list[ir.Value | None]:
    split = projections[0].producer()
    if split is not None and split.op_type == "Split" and list(split.outputs) == projections:
        return [split.inputs[0], None, None]
    return list(projections)

"""Replace TensorScatter and Attention by ONNX Runtime's GroupQueryAttention.

The standard operator costs by the cache's capacity there; this one costs by the tokens that are live.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes import rotary
from qsample.exporter.passes.editing import (
    MICROSOFT,
    Builder,
    attribute,
    inputs,
    made_by,
    nodes,
    only_consumer,
    prune,
    replace,
    size,
)
from qsample.exporter.passes.norms import RMS_NORM

SWAP_HEADS = [0, 2, 1, 3]


def fuse_attention(model: ir.Model) -> None:
    graph = model.graph
    counts, last, bound = _lengths(graph)

    @cache
    def tabulate(factor: ir.Value, length: int) -> ir.Value | None:
        values = rotary.table(model, factor, length)
        return None if values is None else Builder(graph).constant(values)

    for node in nodes(graph, "Attention"):
        query, keys, values, _ = inputs(node)
        (key_cache, key, _), (value_cache, value, _) = made_by(keys, "TensorScatter"), made_by(values, "TensorScatter")
        kv_heads, length, width = (size(key_cache, axis) for axis in (1, 2, 3))
        heads = size(query, 1)
        if width % 8:  # the kernel refuses these
            continue

        tables: list[ir.Value | None] = [None, None]
        of_query, of_key = rotary.match(query, width), rotary.match(key, width)
        if of_query and of_key and of_query[1:] == of_key[1:] and width % 16 == 0:
            found = [tabulate(factor, length) for factor in of_query[1:]]
            if None not in found:
                query, key, tables = of_query.x, of_key.x, found

        add, result = Builder(graph, node), node.outputs[0]
        projections = _packed([_merged(add, x) for x in (query, key, value)])
        attended, new_keys, new_values = add.many(
            "GroupQueryAttention",
            3,
            *(*projections, key_cache, value_cache, last, bound, *tables, *[None] * 7, counts),
            domain=MICROSOFT,
            num_heads=heads,
            kv_num_heads=kv_heads,
            scale=attribute(result, "scale"),
            softcap=attribute(result, "softcap"),
            local_window_size=int(node.metadata_props["qsample.window"]) or -1,
            do_rotary=int(tables[0] is not None),
        )
        replace(keys, new_keys)
        replace(values, new_values)
        flat = only_consumer(only_consumer(result, "Transpose"), "Reshape")
        if flat is not None and flat.shape is not None and len(flat.shape) == 3 and flat.shape[2] == heads * width:
            replace(flat, attended)
        else:
            replace(result, add("Transpose", add("Reshape", attended, [0, 0, heads, width]), perm=SWAP_HEADS))
    prune(model)


def _lengths(graph: ir.Graph) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Each row's new tokens, the index of its last token, and a bound on every row's padded length."""
    given = {value.name: value for value in graph.inputs}
    add = Builder(graph, graph[0])
    start, counts = (add("Reshape", given[name], [-1]) for name in ("start_position", "num_tokens"))
    last = add("Max", add("Sub", add("Add", start, counts), np.int32(1)), np.int32(0))
    width = add("Cast", add("Gather", add("Shape", given["input_ids"]), 1), to=int(ir.DataType.INT32))
    return counts, last, add("Add", add("ReduceMax", start, keepdims=0), width)


def _merged(add: Builder, x: ir.Value) -> ir.Value:
    """[B, heads, S, width] as [B, S, heads * width], undoing the model's own reshaping where it can be seen."""
    if norm := made_by(x, RMS_NORM):  # a norm over each head commutes with the transpose
        if (swapped := made_by(norm[0], "Transpose")) and attribute(norm[0], "perm") == SWAP_HEADS:
            normed = add(RMS_NORM, swapped[0], norm[1], epsilon=attribute(x, "epsilon"), axis=-1)
            return add("Reshape", normed, [0, 0, -1])
    elif (swapped := made_by(x, "Transpose")) and attribute(x, "perm") == SWAP_HEADS:
        flat = made_by(swapped[0], "Reshape")
        if flat and flat[0].shape is not None and len(flat[0].shape) == 3:
            return flat[0]
        return add("Reshape", swapped[0], [0, 0, -1])
    return add("Reshape", add("Transpose", x, perm=SWAP_HEADS), [0, 0, -1])


def _packed(projections: list[ir.Value]) -> list[ir.Value | None]:
    split = projections[0].producer()
    if split is not None and split.op_type == "Split" and list(split.outputs) == projections:
        return [split.inputs[0], None, None]
    return list(projections)

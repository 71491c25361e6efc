"""Name each attention's inputs and result, with a row for each token, so that the back end can swap in a paged one."""

from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.backends.openvino.paging import Names
from qsample.exporter.editing import (
    SWAP_HEADS,
    Builder,
    attribute,
    count_rows_by_ids,
    graph_input,
    inputs,
    made_by,
    nodes,
    only_consumer,
    replace,
    size,
    to_rewrite,
)
from qsample.exporter.passes.attention.parts import Attended, needs_its_mask, tokens_first
from qsample.nn.markers import ROTARY


def name_attention(model: ir.Model) -> None:
    graph = model.graph
    count_rows_by_ids(graph)
    for node in [node for node in nodes(graph, "Attention") if _can_be_paged(node)]:
        _name(graph, node, graph_input(graph, "input_ids"))
    graph.sort()


def rotate_token_by_token(model: ir.Model) -> None:
    """Give the rotary marker its input as [B * S, heads, 1, size], the shape in which OpenVINO fuses it."""
    flat = cache(lambda positions: add("Reshape", positions, [-1, 1]))
    for add, node in to_rewrite(model, ROTARY):
        x, positions, *tables = inputs(node)
        tokens = add("Reshape", (made_by(x, "Reshape") or [x])[0], [-1, size(x, 2), 1, size(x, 3)])
        rotated = add(ROTARY, tokens, flat(positions), *tables, domain=node.domain, **node.attributes)
        replace(node.outputs[0], add("Reshape", rotated, add("Shape", x)))


def _can_be_paged(node: ir.Node) -> bool:
    return not (attribute(node.outputs[0], "softcap") or Attended.of(node).sinks or needs_its_mask(node))


def _name(graph: ir.Graph, node: ir.Node, ids: ir.Value) -> None:
    result, (query, keys, values, _) = node.outputs[0], inputs(node)
    key_write, value_write = keys.producer(), values.producer()
    assert key_write is not None and value_write is not None
    kv_heads, heads, width = size(keys, 1), size(query, 1), size(query, 3)
    add, names = Builder(graph, node), Names.beside(str(inputs(key_write)[0].name))

    def by_head(rows: ir.Value, count: int) -> ir.Value:
        shape = add("Concat", add("Shape", ids), [count, width], axis=0)
        return add("Transpose", add("Reshape", rows, shape), perm=SWAP_HEADS)

    readers = (
        (node, 0, heads, names.query),
        (key_write, 1, kv_heads, names.key),
        (value_write, 1, kv_heads, names.value),
    )
    for reader, place, count, name in readers:
        old = inputs(reader)[place]
        by_token = tokens_first(add, old)
        rows = add("Reshape", (made_by(by_token, "Reshape") or [by_token])[0], [-1, count * width])
        rows.name = name
        new = by_head(rows, count)
        new.type, new.shape = old.type, old.shape
        reader.replace_input_with(place, new)

    # The back end reads the scale as a tensor. OpenVINO drops an unused constant, so the query is multiplied by it.
    scale = add.constant(np.float32(attribute(result, "scale")), names.scale)
    unscaled = inputs(node)[0]
    scaled = add("Mul", unscaled, scale)
    scaled.type, scaled.shape = unscaled.type, unscaled.shape
    node.replace_input_with(0, scaled)
    node.attributes["scale"] = ir.AttrFloat32("scale", 1.0)

    users, flat = list(result.uses()), only_consumer(only_consumer(result, "Transpose"), "Reshape")
    rows = add("Reshape", add("Transpose", result, perm=SWAP_HEADS), [-1, heads * width])
    rows.name = names.result
    if flat is not None:
        replace(flat, add("Reshape", rows, made_by(flat, "Reshape")[1]))
    else:
        restored = by_head(rows, heads)
        for user, place in users:
            user.replace_input_with(place, restored)

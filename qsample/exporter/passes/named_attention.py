"""Name what goes into and comes out of each attention, a row for each token, so that a back end can swap its own in."""

import numpy as np
import onnx_ir as ir

from qsample.backends.openvino_paging import Names
from qsample.exporter.passes import rotary
from qsample.exporter.passes.attention_parts import SWAP_HEADS, Attended, needs_its_mask
from qsample.exporter.passes.editing import (
    Builder,
    attribute,
    count_rows_by_ids,
    graph_input,
    inputs,
    made_by,
    nodes,
    only_consumer,
    prune,
    replace,
    size,
)


def name_attention(model: ir.Model) -> int:
    graph = model.graph
    ids = graph_input(graph, "input_ids")
    count_rows_by_ids(graph)
    found = [node for node in nodes(graph, "Attention") if _can_be_paged(node)]
    for node in found:
        _name(graph, node, ids)
    prune(model)
    graph.sort()
    return len(found)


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
        rows = add("Reshape", _token_major(add, old, count, width), [-1, count * width])
        rows.name = name
        new = by_head(rows, count)
        new.type, new.shape = old.type, old.shape
        reader.replace_input_with(place, new)

    # The back end reads the scale as a tensor, and only one that is used reaches it.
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


def _token_major(add: Builder, x: ir.Value, heads: int, width: int) -> ir.Value:
    """The elements of `x` [B, heads, S, width] token by token, in any shape, and if it can with no transposition."""
    if rotation := rotary.match(x, width):
        tokens = add("Reshape", _token_major(add, rotation.x, heads, width), [-1, heads, 1, width])
        cos, sin = (add("Reshape", factor, [-1, 1, 1, width]) for factor in rotation[1:])
        first = add("Slice", tokens, [0], [width // 2], [3], [1])
        second = add("Slice", tokens, [width // 2], [2**63 - 1], [3], [1])
        turned = add("Concat", add("Mul", second, np.float32(-1)), first, axis=-1)
        return add("Add", add("Mul", tokens, cos), add("Mul", turned, sin))
    if (swapped := made_by(x, "Transpose")) and attribute(x, "perm") == SWAP_HEADS:
        return (made_by(swapped[0], "Reshape") or swapped)[0]
    return add("Transpose", x, perm=SWAP_HEADS)

"""Take an `Attention` node apart, as a fused kernel wants it: flat projections, the caches, and rotary tables."""

from collections.abc import Container
from typing import NamedTuple

import onnx_ir as ir

from qsample.exporter.editing import SWAP_HEADS, Builder, attribute, inputs, made_by, only_consumer, replace, size
from qsample.exporter.passes.layers.rotary import tables_of
from qsample.nn.attention import CHUNKED, SEES_AHEAD, WINDOW
from qsample.nn.markers import ROTARY

RING = "qsample.ring"  # marks an Attention node whose caches wrap round, and each of those with its `Port.ring`


class Attended(NamedTuple):
    """The inputs of an `Attention` node."""

    query: ir.Value
    keys: ir.Value
    values: ir.Value
    mask: ir.Value
    sinks: ir.Value | None  # [heads]

    @classmethod
    def of(cls, node: ir.Node) -> "Attended":
        query, keys, values, mask, *sinks = inputs(node)
        return cls(query, keys, values, mask, sinks[0] if sinks else None)


def needs_its_mask(node: ir.Node) -> bool:
    """Whether a row's length and a sliding window cannot say what it sees."""
    has_chunks = CHUNKED in node.metadata_props and int(node.metadata_props[WINDOW]) < size(inputs(node)[1], 2)
    return has_chunks or RING in node.metadata_props or SEES_AHEAD in node.metadata_props


class Parts(NamedTuple):
    projections: list[ir.Value]  # query, key and value: [B, S, heads * width]
    caches: list[ir.Value]  # of the keys and of the values, before this step
    tables: list[ir.Value | None]  # cos and sin [C, pairs], if the projections have yet to be rotated
    heads: int
    kv_heads: int
    width: int
    scale: float
    softcap: float
    window: int  # or 0


def take_apart(add: Builder, node: ir.Node, pairs: Container[int]) -> Parts:
    """Find `node`'s parts. They take in a rotary embedding by halves, if it has one of these numbers of `pairs`.

    A layer that reads the caches which another has written has no projection but its query.
    """
    result, (query, keys, values, *_) = node.outputs[0], inputs(node)
    caches, by_head = [keys, values], [query]
    if made_by(keys, "TensorScatter"):
        (caches[0], key, _), (caches[1], value, _) = made_by(keys, "TensorScatter"), made_by(values, "TensorScatter")
        by_head += [key, value]
    by_token, tables = [tokens_first(add, each) for each in by_head], [None, None]
    markers = [made_by(each, ROTARY) for each in by_token[:2]]
    is_shared = all(markers) and markers[0][1:] == markers[-1][1:]
    if is_shared and not attribute(by_token[0], "interleaved") and size(markers[0][2], 1) in pairs:
        tables, by_token[:2] = [*tables_of(by_token[0])], [marker[0] for marker in markers]  # type: ignore[list-item]
    sizes = size(query, 1), size(keys, 1), size(keys, 3)
    settings = attribute(result, "scale"), attribute(result, "softcap"), int(node.metadata_props[WINDOW])
    return Parts([flattened(add, each) for each in by_token], caches, tables, *sizes, *settings)  # type: ignore[arg-type]


def put_in_place(add: Builder, node: ir.Node, attended: ir.Value, *caches: ir.Value) -> None:
    """Replace `node` by a fused kernel's results. `attended` is [B, S, heads * width]."""
    result, (query, *old_caches) = node.outputs[0], inputs(node)
    heads, width = size(query, 1), size(query, 3)
    for old, new in zip(old_caches, caches, strict=False):
        replace(old, new)
    flat = only_consumer(only_consumer(result, "Transpose"), "Reshape")
    if flat is not None and flat.shape is not None and len(flat.shape) == 3 and flat.shape[2] == heads * width:
        replace(flat, attended)
    else:
        replace(result, add("Transpose", add("Reshape", attended, [0, 0, heads, width]), perm=SWAP_HEADS))


def tokens_first(add: Builder, x: ir.Value) -> ir.Value:
    """Give `x` [B, heads, S, width] the shape [B, S, heads, width], which it usually had a node earlier."""
    is_swapped = made_by(x, "Transpose") and attribute(x, "perm") == SWAP_HEADS
    return made_by(x, "Transpose")[0] if is_swapped else add("Transpose", x, perm=SWAP_HEADS)


def flattened(add: Builder, x: ir.Value) -> ir.Value:
    """Give `x` [B, S, heads, width] the shape [B, S, heads * width], which it usually had a node earlier."""
    flat, *_ = made_by(x, "Reshape") or [x]
    return flat if flat.shape is not None and len(flat.shape) == 3 else add("Reshape", x, [0, 0, -1])

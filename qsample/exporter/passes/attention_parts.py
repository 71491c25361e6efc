"""Take an `Attention` node apart, as a fused kernel wants it: flat projections, the caches, and rotary tables."""

from typing import NamedTuple

import onnx_ir as ir

from qsample.exporter.passes import rotary
from qsample.exporter.passes.editing import Builder, attribute, capacity, inputs, made_by, only_consumer, replace, size
from qsample.exporter.passes.norms import RMS_NORM
from qsample.nn.attention import CHUNKED, WINDOW

SWAP_HEADS = [0, 2, 1, 3]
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
    return bool({CHUNKED, RING} & node.metadata_props.keys())


class Parts(NamedTuple):
    projections: list[ir.Value]  # query, key and value: [B, S, heads * width]
    caches: list[ir.Value]  # of the keys and of the values, before this step
    tables: list[ir.Value | None]  # cos and sin [C, width / 2], if the projections have yet to be rotated
    heads: int
    kv_heads: int
    width: int
    scale: float
    softcap: float
    window: int  # or 0


def head_width(node: ir.Node) -> int:
    return size(inputs(node)[0], 3)


class Dismantler:
    """For the layers of one model, which share their tables."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._tables: dict[ir.Value, ir.Value | None] = {}

    def take_apart(self, node: ir.Node, rotates: bool) -> Parts:
        """A layer that reads the caches which another has written has no projection but its query."""
        query, keys, values, *_ = inputs(node)
        heads, kv_heads, width, length = size(query, 1), size(keys, 1), size(keys, 3), capacity(self._model)
        result, add = node.outputs[0], Builder(self._model.graph, node)
        settings = (attribute(result, "scale"), attribute(result, "softcap"), int(node.metadata_props[WINDOW]))
        if not made_by(keys, "TensorScatter"):
            return Parts([merged(add, query)], [keys, values], [None, None], heads, kv_heads, width, *settings)
        (key_cache, key, _), (value_cache, value, _) = made_by(keys, "TensorScatter"), made_by(values, "TensorScatter")

        tables: list[ir.Value | None] = [None, None]
        of_query, of_key = rotary.match(query, width), rotary.match(key, width)
        if rotates and of_query and of_key and of_query[1:] == of_key[1:]:
            found = [self._table(factor, length) for factor in of_query[1:]]
            if None not in found:
                query, key, tables = of_query.x, of_key.x, found

        projections = [merged(add, x) for x in (query, key, value)]
        return Parts(projections, [key_cache, value_cache], tables, heads, kv_heads, width, *settings)

    def put_in_place(self, node: ir.Node, attended: ir.Value, *caches: ir.Value) -> None:
        """The fused kernel's results, of which the first is [B, S, heads * width]."""
        result, (query, *old_caches) = node.outputs[0], inputs(node)
        add, heads, width = Builder(self._model.graph, node), size(query, 1), size(query, 3)
        for old, new in zip(old_caches, caches, strict=False):
            replace(old, new)
        flat = only_consumer(only_consumer(result, "Transpose"), "Reshape")
        if flat is not None and flat.shape is not None and len(flat.shape) == 3 and flat.shape[2] == heads * width:
            replace(flat, attended)
        else:
            replace(result, add("Transpose", add("Reshape", attended, [0, 0, heads, width]), perm=SWAP_HEADS))

    def _table(self, factor: ir.Value, length: int) -> ir.Value | None:
        if factor not in self._tables:
            values = rotary.table(self._model, factor, length)
            self._tables[factor] = None if values is None else Builder(self._model.graph).constant(values)
        return self._tables[factor]


def merged(add: Builder, x: ir.Value) -> ir.Value:
    """[B, heads, S, width] as [B, S, heads * width], undoing the model's own reshaping where it can be seen."""
    by_position = _before_swap(add, x)
    if by_position is None:
        by_position = add("Transpose", x, perm=SWAP_HEADS)
    flat = made_by(by_position, "Reshape")
    if flat and flat[0].shape is not None and len(flat[0].shape) == 3:
        return flat[0]
    return add("Reshape", by_position, [0, 0, -1])


def _before_swap(add: Builder, x: ir.Value) -> ir.Value | None:
    """`x` as [B, S, heads, width], if the model had it so. A cast, or a norm over each head, commutes with the swap."""
    node = x.producer()
    if node is None or node.op_type not in ("Transpose", "Cast", RMS_NORM):
        return None
    source, *rest = inputs(node)
    if node.op_type == "Transpose":
        return source if attribute(x, "perm") == SWAP_HEADS else None
    earlier = _before_swap(add, source)
    return None if earlier is None else add(node.op_type, earlier, *rest, **node.attributes)

"""Spell a hybrid's recurrences in standard operators, for all of a step's tokens at once and with no loop."""

from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import (
    SWAP_HEADS,
    Builder,
    before_casts,
    columns,
    graph_input,
    inputs,
    replace_node,
    size,
    to_rewrite,
    weight,
)
from qsample.nn.recurrence import CONVOLVE, RECUR
from qsample.signature import MAX_CHUNK

FLOAT, ZERO, END = int(ir.DataType.FLOAT), np.float32(0), 2**31 - 1
SWAP_LAST = [0, 1, 3, 2]


class _Rows:
    """The masks and counts of a step's rows, which all of its recurrent layers share."""

    def __init__(self, graph: ir.Graph) -> None:
        add = self._add = Builder(graph, graph[0])
        self.counts, start = graph_input(graph, "num_tokens"), graph_input(graph, "start_position")
        self._columns = columns(add)
        self.is_live = add("Unsqueeze", add("Less", self._columns, self.counts), [2])  # [B, S, 1]
        self._is_fresh = add("And", add("Equal", start, np.int32(0)), add("Greater", self.counts, np.int32(0)))

    def begun(self, add: Builder, state: ir.Value) -> ir.Value:
        """Zero the state of fresh rows. Nothing else reads `state`, so a CPU may write its successor over it."""
        is_fresh = add("Reshape", self._is_fresh, [-1] + [1] * (len(state.shape or ()) - 1))
        return add("Where", is_fresh, ZERO, state)

    @cached_property
    def earlier(self) -> ir.Value:
        """A matrix [S, S] that is 1 below the diagonal."""
        return self._pairs("Greater", self._columns)

    @cached_property
    def so_far(self) -> ir.Value:
        return self._add("Add", self.earlier, self.blocks[0])

    @cached_property
    def blocks(self) -> list[ir.Value]:
        """Matrices [S, S] that are 1 in blocks of 1, 2, 4 and so on along the diagonal."""
        widths = (np.int32(1 << level) for level in range(MAX_CHUNK.bit_length()))
        return [self._pairs("Equal", self._add("Div", self._columns, width)) for width in widths]

    @cached_property
    def corners(self) -> list[ir.Value]:
        """What each size of block has beside the one before."""
        return [self._add("Sub", larger, smaller) for smaller, larger in pairwise(self.blocks)]

    def _pairs(self, comparison: str, numbers: ir.Value) -> ir.Value:
        return self._add("Cast", self._add(comparison, self._add("Unsqueeze", numbers, [1]), numbers), to=FLOAT)


def spell_out_recurrences(model: ir.Model) -> None:
    rows = cache(lambda: _Rows(model.graph))
    for add, node in to_rewrite(model, CONVOLVE, RECUR):
        replace_node(node, *(_convolve if node.op_type == CONVOLVE else _recur)(add, node, rows()))


def taps_of(node: ir.Node) -> tuple[np.ndarray, np.ndarray | None]:
    """A convolution's weights [taps, channels] and its bias, in float32."""
    taps, *bias = (weight(before_casts(value)).numpy().astype(np.float32) for value in inputs(node)[2:])
    return np.ascontiguousarray(taps[:, 0].T), bias[0] if bias else None


def _convolve(add: Builder, node: ir.Node, rows: _Rows) -> tuple[ir.Value, ir.Value]:
    (x, state, *_), (taps, bias) = inputs(node), taps_of(node)
    kept, channels = len(taps) - 1, taps.shape[1]
    joined = add("Concat", rows.begun(add, state), x, axis=1)
    total = None if bias is None else add.constant(bias)
    for delay, factors in enumerate(taps):
        term = add("Mul", add("Slice", joined, [delay], [delay - kept or END], [1]), factors)
        total = term if total is None else add("Add", term, total)
    latest = add("Add", add("Unsqueeze", rows.counts, [2]), np.arange(kept, dtype=np.int32)[:, None])
    result = add("Reshape", total, add("Shape", x))  # or TensorRT loses track of the sizes after it
    return result, add("GatherElements", joined, add("Expand", latest, [1, kept, channels]), axis=1)


def _recur(add: Builder, node: ir.Node, rows: _Rows) -> tuple[ir.Value, ir.Value]:
    query, key, value, decay, state, *rate = inputs(node)
    heads, key_size, value_size = (size(state, axis) for axis in (1, 2, 3))

    def by_head(x: ir.Value, width: int) -> ir.Value:
        """Reshape `x` to [B, heads or 1, S, width], with zeros for padding, which then changes nothing."""
        count = size(x, 2) // width
        x = add("Transpose", add("Reshape", add("Where", rows.is_live, x, ZERO), [0, 0, count, width]), perm=SWAP_HEADS)
        return x if count in (1, heads) else add("Gather", x, np.arange(count).repeat(heads // count), axis=1)

    query, key, value, decay = map(by_head, (query, key, value, decay), (key_size, key_size, value_size, 1))
    matrix, keys = rows.begun(add, state), add("Transpose", key, perm=SWAP_LAST)
    # What is left, at token i, of the matrix and of what token j added. A difference of two long sums would lose bits.
    of_matrix = add("Exp", add("CumSum", decay, 2))
    of_tokens = add("Mul", add("Exp", add("CumSum", add("Mul", decay, rows.earlier), 2)), rows.so_far)
    if rate:
        rates = by_head(rate[0], 1)
        overlaps = add("Mul", add("Mul", add("MatMul", key, keys), of_tokens), add("Mul", rates, rows.earlier))
        missing = add("Sub", value, add("Mul", add("MatMul", key, matrix), of_matrix))
        value = add("MatMul", _inverse(add, overlaps, rows), add("Mul", missing, rates))

    recalled = add("Mul", add("MatMul", query, matrix), of_matrix)
    result = add("Add", recalled, add("MatMul", add("Mul", add("MatMul", query, keys), of_tokens), value))
    of_matrix, of_tokens = (add("Slice", each, [-1], [END], [2]) for each in (of_matrix, of_tokens))
    matrix = add("Add", add("Mul", matrix, of_matrix), add("MatMul", add("Mul", keys, of_tokens), value))
    return add("Reshape", add("Transpose", result, perm=SWAP_HEADS), [0, 0, heads * value_size]), matrix


def _inverse(add: Builder, lower: ir.Value, rows: _Rows) -> ir.Value:
    """Invert the identity plus `lower`, by doubling blocks. A power series would cancel badly when keys repeat."""
    first, *others = rows.corners
    inverse = add("Sub", rows.blocks[0], add("Mul", lower, first))
    for corner in others:
        inverse = add("Sub", inverse, add("MatMul", add("MatMul", inverse, add("Mul", lower, corner)), inverse))
    return inverse

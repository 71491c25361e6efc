"""Lowerings of the operations that pick or replace elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch

from qsample.exporter.recorder.symbol import DYNAMIC, Operand, Symbol, example_shapes, require

if TYPE_CHECKING:
    from qsample.exporter.recorder.graph import Recorder

END = 2**31 - 1
WHOLE = slice(None)


def _gather(g: Recorder, _: Symbol, x: Operand, /, dim: int, index: Operand) -> ir.Value:
    require(isinstance(dim, int), "dim must be a Python integer")
    require(len(index.shape) == len(x.shape) > 0, "the index must have the tensor's rank")
    return g.op("GatherElements", x, index, axis=dim)


def _scatter(g: Recorder, _: Symbol, x: Operand, /, dim: int, index: Operand, src: Operand) -> ir.Value:
    require(isinstance(dim, int), "dim must be a Python integer")
    require(isinstance(src, Operand) and example_shapes(src) == example_shapes(index), "src must be shaped as index")
    return g.op("ScatterElements", x, index, src, axis=dim)


def _take_blocks(g: Recorder, out: Symbol, table: Symbol, index: Symbol, /) -> ir.Value:
    pairs = zip(example_shapes(table), example_shapes(index), strict=True)
    require(all(a[:2] == b[:2] for a, b in pairs), "the table and the index must share their first two axes")
    # TensorRT's GatherND takes one batch axis at most.
    flat = g.op("GatherND", table.flatten(0, 1), index.long().flatten(0, 1)[..., None], batch_dims=1)
    if DYNAMIC not in out.shape[1:]:
        return g.op("Reshape", flat, [-1, *out.shape[1:]])
    require(out.shape[-1] is not DYNAMIC, "the blocks' width is dynamic")
    return g.op("Reshape", flat, g.op("Concat", g.op("Shape", index), [out.shape[-1]], axis=0))


def _getitem(g: Recorder, _: Symbol, x: Operand, key: Any, /) -> ir.Value:
    items = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(item, Operand) for item in items):
        return _index_by_tensors(g, x, items)
    require(all(map(_is_basic, items)), "an index must be a tensor, an integer, a slice of integers, None or ...")
    require(items.count(Ellipsis) < 2, "an index may have one ellipsis")
    if Ellipsis in items:
        at = items.index(Ellipsis)
        named_axes = len(items) - items.count(None) - 1
        items[at : at + 1] = [WHOLE] * (len(x.shape) - named_axes)

    of_input = [item for item in items if item is not None]
    of_output = [item for item in items if not isinstance(item, int)]

    value = g.value(x)
    for axis, item in enumerate(of_input):
        part = slice(item, item + 1 or None) if isinstance(item, int) else item
        if x.shape[axis] is DYNAMIC:
            _check_dynamic_slice(x, axis, part)
        value = _slice(g, value, axis, x.shape[axis], part)
    dropped = [axis for axis, item in enumerate(of_input) if isinstance(item, int)]
    if dropped:
        value = g.op("Squeeze", value, dropped)
    added = [axis for axis, item in enumerate(of_output) if item is None]
    return g.op("Unsqueeze", value, added) if added else value


def _is_basic(item: object) -> bool:
    if isinstance(item, slice):
        return all(bound is None or type(bound) is int for bound in (item.start, item.stop, item.step))
    return item is None or item is Ellipsis or type(item) is int  # not a bool, which adds an axis


def _slice(g: Recorder, value: ir.Value, axis: int, size: Any, part: slice) -> ir.Value:
    is_whole = part == WHOLE if size is DYNAMIC else len(range(size)[part]) == size
    if is_whole:
        return value
    start = part.start or 0
    stop = END if part.stop is None else part.stop
    steps = [] if part.step in (None, 1) else [[part.step]]
    return g.op("Slice", value, [start], [stop], [axis], *steps)


def _check_dynamic_slice(x: Operand, axis: int, part: slice) -> None:
    """Refuse a slice such as `[5:]`, which has one length in both examples and so would pass for static."""
    in_examples = {len(range(shape[axis])[part]) for shape in example_shapes(x)}
    bounds = [abs(bound) for bound in (part.start, part.stop) if bound is not None]
    in_general = {len(range(size)[part]) for size in (END, *(bound + 1 for bound in bounds), *filter(None, bounds))}
    require(len(in_examples) > 1 or in_general == in_examples, "this slice of a dynamic axis is not supported")


def _index_by_tensors(g: Recorder, table: Operand, indices: Sequence[Any]) -> ir.Value:
    """Lower `table[rows]` or `table[rows, columns]`."""
    are_integers = all(isinstance(x, Operand) and x.dtype in (torch.int32, torch.int64) for x in indices)
    require(are_integers and len(indices) <= 2, "only one or two integer tensors, on the first axes, can be an index")
    if len(indices) == 1:
        return g.op("Gather", table, indices[0])
    rows, columns = indices
    pairs = torch.cat([rows.expand_as(columns)[..., None], columns[..., None]], -1)
    return g.op("GatherND", table, pairs.long())


LOWERINGS: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": _scatter,
    "take_blocks": _take_blocks,
    "__getitem__": _getitem,
}

"""Lowerings of the operations that join, cut, reshape or fill tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
from torch import Tensor

from qsample.exporter.recorder.symbol import DYNAMIC, Operand, Symbol, example_shapes, require

if TYPE_CHECKING:
    from qsample.exporter.recorder.graph import Recorder


def _require_integers(*arguments: Any) -> None:
    require(all(isinstance(x, int) for x in arguments), "sizes and axes must be Python integers")


def _cat(g: Recorder, out: Symbol, parts: Sequence[Operand], /, dim: int = 0) -> ir.Value:
    _require_integers(dim)
    require(all(len(part.shape) == len(out.shape) for part in parts), "the parts differ in rank")
    return g.op("Concat", *(g.value(part, out.dtype) for part in parts), axis=dim)


def _split(
    g: Recorder, parts: Sequence[Tensor], x: Symbol, sizes: int | Sequence[int], /, dim: int = 0
) -> Sequence[ir.Value]:
    _require_integers(dim, *(sizes if isinstance(sizes, Sequence) else [sizes]))
    require(x.shape[dim] is not DYNAMIC, "the axis is dynamic")
    return g.ops("Split", [x, [part.shape[dim] for part in parts]], {"axis": dim}, len(parts))


def _pad(
    g: Recorder, out: Symbol, x: Symbol, /, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> ir.Value:
    _require_integers(*pad)
    require(mode == "constant", f"mode={mode!r} is not supported")
    require(all(amount >= 0 for amount in pad), "negative padding is not supported: slice instead")
    if not any(pad):
        return x.value
    # torch lists (before, after) from the last axis back. ONNX lists every before, then every after.
    untouched = [0] * (len(x.shape) - len(pad) // 2)
    pads = [*untouched, *reversed(pad[0::2]), *untouched, *reversed(pad[1::2])]
    return g.op("Pad", x, pads, g.value(0 if value is None else value, out.dtype))


def _reshape(g: Recorder, out: Symbol, x: Operand) -> ir.Value | None:
    """Give `x` the shape of `out`. Returns None if no constant can spell that shape."""
    before, after = example_shapes(x), example_shapes(out)
    if before == after:
        return g.value(x)
    require(0 not in out.shape and out.shape, "the result is empty or a scalar")
    kept = 0  # leading axes that stay as they are, which Reshape copies when given a 0
    while kept < len(out.shape) - 1 and all(a[: kept + 1] == b[: kept + 1] for a, b in zip(before, after, strict=True)):
        kept += 1
    rest = [-1 if size is DYNAMIC else size for size in out.shape[kept:]]
    return g.op("Reshape", x, [0] * kept + rest) if rest.count(-1) < 2 else None


def _flatten(g: Recorder, out: Symbol, x: Symbol, /, start_dim: int = 0, end_dim: int = -1) -> ir.Value:
    _require_integers(start_dim, end_dim)
    reshaped = _reshape(g, out, x)
    if reshaped is not None:
        return reshaped
    require((start_dim, end_dim) == (0, 1), "with a dynamic axis after them, only the first two axes can be merged")
    return g.op("Reshape", x, g.op("Concat", [-1], g.op("Shape", x, start=2), axis=0))


def _unflatten(g: Recorder, out: Symbol, x: Symbol, /, dim: int, sizes: Sequence[int]) -> ir.Value | None:
    _require_integers(dim, *sizes)
    reshaped = _reshape(g, out, x)
    require(reshaped is not None, "more than one dynamic axis would move")
    return reshaped


def _view_as(g: Recorder, out: Symbol, x: Operand, like: Operand, /) -> ir.Value:
    reshaped = _reshape(g, out, x)
    return g.op("Reshape", x, g.op("Shape", like)) if reshaped is None else reshaped


def _expand_as(g: Recorder, out: Symbol, x: Operand, like: Operand, /) -> ir.Value:
    if example_shapes(x) == example_shapes(out):
        return g.value(x)
    return g.op("Expand", x, g.op("Shape", like))


def _full_like(
    g: Recorder, out: Symbol, like: Symbol, /, fill_value: float = 0, *, dtype: torch.dtype | None = None
) -> ir.Value:
    """The `dtype` is not read, since `out` already has it."""
    shape = g.op("Shape", like) if DYNAMIC in out.shape else g.value(out.shape, torch.int64)
    return g.op("Expand", g.value(fill_value, out.dtype), shape)


def _columns(g: Recorder, _: Symbol, x: Symbol, /) -> ir.Value:
    is_dynamic = x.shape[-1] is DYNAMIC
    size = g.op("Gather", g.op("Shape", x), len(x.shape) - 1) if is_dynamic else x.shape[-1]
    return g.op("Cast", g.op("Range", 0, size, 1), to=int(ir.DataType.INT32))


LOWERINGS: dict[str, Callable[..., Any]] = {
    "cat": _cat,
    "split": _split,
    "pad": _pad,
    "flatten": _flatten,
    "unflatten": _unflatten,
    "view_as": _view_as,
    "expand_as": _expand_as,
    "zeros_like": _full_like,
    "full_like": _full_like,
    "columns": _columns,
}

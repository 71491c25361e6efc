"""Lowerings of the operations that work along an axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from qsample.exporter.recorder.graph import Recorder
from qsample.exporter.recorder.symbol import Symbol, require

Axes = int | Sequence[int] | None


def _axis(x: Symbol, dim: int) -> int:
    require(x.shape and isinstance(dim, int), "dim must be a Python integer, and the tensor not a scalar")
    return dim % len(x.shape)


def _reduce(
    op_type: str, g: Recorder, out: Symbol, x: Symbol, /, dim: Axes = None, keepdim: bool = False, *, dtype: Any = None
) -> ir.Value:
    """A sum's `dtype` is not read, since `out` already has it."""
    require(out.dtype != torch.bool, "TensorRT has no boolean reduction")
    dims = dim if isinstance(dim, Sequence) else [] if dim is None else [dim]
    axes = [_axis(x, each) for each in dims or range(len(x.shape))]
    value = g.value(x, out.dtype)
    return g.op(op_type, value, axes, keepdims=int(keepdim)) if axes else value


def _cumsum(g: Recorder, out: Symbol, x: Symbol, /, dim: int) -> ir.Value:
    return g.op("CumSum", g.value(x, out.dtype), _axis(x, dim))


def _argmax(g: Recorder, _: Symbol, x: Symbol, /, dim: int, keepdim: bool = False) -> ir.Value:
    _axis(x, dim)
    return g.op("ArgMax", x, axis=dim, keepdims=int(keepdim))


def _topk(
    g: Recorder, _: object, x: Symbol, /, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[ir.Value]:
    require(isinstance(k, int), "k must be a Python integer")
    attributes = {"sorted": int(sorted)}
    if _axis(x, dim) != _axis(x, -1):
        attributes["axis"] = dim
    if not largest:
        attributes["largest"] = 0
    return g.ops("TopK", [x, [k]], attributes, 2)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "sum": partial(_reduce, "ReduceSum"),
    "amax": partial(_reduce, "ReduceMax"),
    "amin": partial(_reduce, "ReduceMin"),
    "cumsum": _cumsum,
    "argmax": _argmax,
    "topk": _topk,
}

"""Lowerings of the operations that work element by element."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from qsample.exporter.recorder.graph import Recorder
from qsample.exporter.recorder.symbol import Operand, Symbol, examples_of, require

Number = Operand | float


def _numeric(op_type: str, g: Recorder, out: Symbol, *operands: Number) -> ir.Value:
    require(out.dtype != torch.bool, f"ONNX has no {op_type} of booleans")
    if out.dtype in (torch.float16, torch.bfloat16):
        require(all(isinstance(x, Symbol) for x in operands), "torch would not round the constant to half precision")
    return g.op(op_type, *(g.value(x, out.dtype) for x in operands))


def _reflected(op_type: str, g: Recorder, out: Symbol, b: Number, a: Number, /) -> ir.Value:
    return _numeric(op_type, g, out, a, b)


def _logical(op_type: str, g: Recorder, out: Symbol, *operands: Number) -> ir.Value:
    require(out.dtype == torch.bool, "only booleans are supported, as TensorRT has no bitwise operators")
    return g.op(op_type, *(g.value(x, torch.bool) for x in operands))


def _div(g: Recorder, out: Symbol, a: Number, b: Number, /, *, rounding_mode: str | None = None) -> ir.Value:
    rounding_of_onnx = None if out.dtype.is_floating_point else "trunc"
    require(rounding_mode == rounding_of_onnx, f"ONNX has no rounding_mode={rounding_mode!r} for {out.dtype}")
    return _numeric("Div", g, out, a, b)


def _remainder(g: Recorder, out: Symbol, a: Number, b: Number, /) -> ir.Value:
    require(not out.dtype.is_floating_point, "ONNX has it for integers only")
    return _numeric("Mod", g, out, a, b)


def _compare(op_type: str, g: Recorder, _: Symbol, a: Number, b: Number, /) -> ir.Value:
    dtype = torch.result_type(examples_of(a)[0], examples_of(b)[0])
    require(dtype != torch.bool or op_type == "Equal", "ONNX does not order booleans")
    return g.op(op_type, g.value(a, dtype), g.value(b, dtype))


def _not_equal(g: Recorder, out: Symbol, a: Number, b: Number, /) -> ir.Value:
    return g.op("Not", _compare("Equal", g, out, a, b))


def _isnan(g: Recorder, _: Symbol, x: Symbol, /) -> ir.Value:
    require(x.dtype.is_floating_point, "ONNX has it for floats only")
    return g.op("IsNaN", x)


def _cast(g: Recorder, out: Symbol, x: Symbol, /) -> ir.Value:
    return g.value(x, out.dtype)


def _where(g: Recorder, out: Symbol, condition: Operand, a: Number, b: Number, /) -> ir.Value:
    return g.op("Where", g.value(condition, torch.bool), g.value(a, out.dtype), g.value(b, out.dtype))


def _clamp(g: Recorder, out: Symbol, x: Operand, /, min: Number | None = None, max: Number | None = None) -> ir.Value:
    # Not Clip: a bound that it is not given defaults to the largest finite number, which would swallow an infinity.
    require(out.dtype != torch.bool, "ONNX does not order booleans")
    value = g.value(x, out.dtype)
    if min is not None:
        value = g.op("Max", value, g.value(min, out.dtype))
    if max is not None:
        value = g.op("Min", value, g.value(max, out.dtype))
    return value


LOWERINGS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["add", "__add__"], partial(_numeric, "Add")),
    **dict.fromkeys(["sub", "__sub__"], partial(_numeric, "Sub")),
    **dict.fromkeys(["mul", "__mul__"], partial(_numeric, "Mul")),
    **dict.fromkeys(["div", "__truediv__"], _div),
    **dict.fromkeys(["remainder", "__mod__"], _remainder),
    "__radd__": partial(_reflected, "Add"),
    "__rsub__": partial(_reflected, "Sub"),
    "__rmul__": partial(_reflected, "Mul"),
    "__rtruediv__": partial(_reflected, "Div"),
    "minimum": partial(_numeric, "Min"),
    "maximum": partial(_numeric, "Max"),
    "abs": partial(_numeric, "Abs"),
    "__matmul__": partial(_numeric, "MatMul"),
    "sqrt": partial(_numeric, "Sqrt"),
    "exp": partial(_numeric, "Exp"),
    "log": partial(_numeric, "Log"),
    "__neg__": partial(_numeric, "Neg"),
    **dict.fromkeys(["__and__", "__rand__"], partial(_logical, "And")),
    **dict.fromkeys(["__or__", "__ror__"], partial(_logical, "Or")),
    "__invert__": partial(_logical, "Not"),
    **dict.fromkeys(["lt", "__lt__"], partial(_compare, "Less")),
    **dict.fromkeys(["le", "__le__"], partial(_compare, "LessOrEqual")),
    **dict.fromkeys(["gt", "__gt__"], partial(_compare, "Greater")),
    **dict.fromkeys(["ge", "__ge__"], partial(_compare, "GreaterOrEqual")),
    **dict.fromkeys(["eq", "__eq__"], partial(_compare, "Equal")),
    **dict.fromkeys(["ne", "__ne__"], _not_equal),
    **dict.fromkeys(["float", "int", "long", "clone"], _cast),
    "isnan": _isnan,
    "where": _where,
    "clamp": _clamp,
}

"""The native forms of the stock operators that compute something: a router's, a gate's, a softcap's and the like."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from qsample.exporter.targets.native.program.columns import Columns, Emitter, Tensor, Unfusable

FEW_TERMS = 8  # a sum of this many across rows is quicker as additions of whole rows
_MAPS = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Max": "maximum", "Min": "minimum", "Sum": "add"}
_MAPS |= {"And": "multiply", "Or": "maximum"}
_OF_ONE = {"Sqrt": "root", "Floor": "floor", "Abs": "magnitude", "Sign": "sign"}
_GATES = {"Tanh": "tanh", "Exp": "exp", "Sigmoid": "sigmoid"}
_COMPARISONS = {"Greater": ("greater", 1), "GreaterOrEqual": ("at_least", 1), "Equal": ("equal", 1)}
_COMPARISONS |= {"Less": ("greater", -1), "LessOrEqual": ("at_least", -1)}  # with the operands swapped
_ZERO, _ONE = np.array(0), np.array(1)


def kind_of(tensor: Tensor) -> str:
    return tensor.kind if isinstance(tensor, Columns) else tensor.dtype.kind


class Arithmetic:
    """Each method named for an ONNX operator takes that operator's inputs and attributes."""

    def __init__(self, emit: Emitter) -> None:
        self.emit = emit

    def form_of(self, op_type: str) -> Callable[..., Any]:
        if op_type in _MAPS:
            return lambda *terms: reduce(partial(self.map, _MAPS[op_type]), terms)
        if op_type in _OF_ONE:
            return partial(self.map, _OF_ONE[op_type])
        if op_type in _COMPARISONS:
            function, order = _COMPARISONS[op_type]
            return lambda *pair: self.map(function, *pair[::order]).of_kind("b")
        if op_type in _GATES:
            return lambda x: self._of_all("gate", x, activation=_GATES[op_type], width=x.numbers.size)
        if op_type in ("Log", "Softplus"):
            return partial(self._of_all, op_type.lower())
        if not hasattr(self, op_type):
            raise Unfusable("the kernels have no such operation")
        return getattr(self, op_type)

    def map(self, function: str, *operands: Tensor) -> Columns:
        shape = np.broadcast_shapes(*(each.shape for each in operands))

        def spread(tensor: Tensor) -> Columns:
            values = tensor.numbers if isinstance(tensor, Columns) else tensor
            values = values.reshape(1) if values.size == 1 else np.broadcast_to(values, shape)
            return Columns(values) if isinstance(tensor, Columns) else self.emit.columns(values)

        given = dict(zip("abc", map(spread, operands), strict=False))
        kind = kind_of(operands[function == "where"])
        return self.emit.call("map", given, shape, function=function)[0].of_kind(kind)

    def _of_all(self, kind: str, x: Columns, **settings: Any) -> Columns:
        return self.emit.call(kind, {"x": x}, x.shape, **settings)[0]

    def Where(self, condition: Tensor, chosen: Tensor, other: Tensor) -> Columns:
        return self.map("where", condition, chosen, other)

    def Not(self, x: Columns) -> Columns:
        return self.map("equal", x, _ZERO).of_kind("b")

    def Neg(self, x: Columns) -> Columns:
        return self.map("multiply", x, -_ONE)

    def Relu(self, x: Columns) -> Columns:
        return self.map("maximum", x, _ZERO)

    def Reciprocal(self, x: Columns) -> Columns:
        return self.map("divide", _ONE, x).of_kind("f")

    def Clip(self, x: Columns, least: Tensor | None = None, most: Tensor | None = None) -> Columns:
        x = x if least is None else self.map("maximum", x, least)
        return x if most is None else self.map("minimum", x, most)

    def Div(self, a: Tensor, b: Tensor) -> Columns:
        quotient = self.map("divide", a, b)
        return quotient if quotient.kind == "f" else self.map("truncate", quotient)

    def Mod(self, a: Tensor, b: Tensor, fmod: int = 0) -> Columns:
        whole = self.map("truncate" if fmod else "floor", self.map("divide", a, b))
        return self.map("subtract", a, self.map("multiply", whole, b))

    def Pow(self, x: Tensor, exponent: Tensor) -> Columns:
        power = exponent.item() if isinstance(exponent, np.ndarray) and exponent.size == 1 else None
        if power not in (0.5, -0.5, 2, 3) or not isinstance(x, Columns):
            raise Unfusable("the kernels take only squares, cubes and square roots")
        if power >= 2:
            return reduce(partial(self.map, "multiply"), [x] * int(power))
        return self.map("root", x) if power > 0 else self.Reciprocal(self.map("root", x))

    def Cast(self, x: Columns, to: int, **_: Any) -> Columns:
        dtype = ir.DataType(to).numpy()
        if dtype.kind == "b":
            return x if x.kind == "b" else self.Not(self.Not(x))
        if dtype.kind == "i":
            return (self.map("truncate", x) if x.kind == "f" else x).of_kind("i")
        if dtype != np.float32:
            raise Unfusable(f"it converts to {dtype}")
        return x.of_kind("f")

    def Softmax(self, x: Columns, axis: int = -1) -> Columns:
        return self.emit.by_rows("softmax", {"x": x.moved(axis, -1)}, x.shape[axis]).moved(-1, axis)

    def TopK(self, x: Columns, k: np.ndarray, axis: int = -1, largest: int = 1, **_: Any) -> list[Columns]:
        if not largest:
            values, indices = self.TopK(self.Neg(x), k, axis)
            return [self.Neg(values), indices]
        count = k.item()
        both = self.emit.by_rows("top", {"x": x.moved(axis, -1)}, 2 * count, kept=count)
        values, indices = both[..., :count].of_kind(x.kind), both[..., count:].of_kind("i")
        return [values.moved(-1, axis), indices.moved(-1, axis)]

    def ReduceSum(self, x: Columns, axes: np.ndarray | None = None, keepdims: int = 1, **_: Any) -> Columns:
        return self._reduce(self._sum, x, axes, keepdims)

    def ReduceMean(self, x: Columns, axes: np.ndarray | None = None, keepdims: int = 1, **_: Any) -> Columns:
        total = self.ReduceSum(x, axes, keepdims)
        return self.map("divide", total, np.array(x.numbers.size // total.numbers.size))

    def ReduceMax(self, x: Columns, axes: np.ndarray | None = None, keepdims: int = 1, **_: Any) -> Columns:
        return self._reduce(lambda x, axis: self.TopK(x, _ONE, axis)[0], x, axes, keepdims)

    def _reduce(self, along: Callable[..., Columns], x: Columns, axes: np.ndarray | None, keepdims: int) -> Columns:
        if axes is None or not axes.size:
            raise Unfusable("it reduces over all tokens")
        reduced = reduce(along, axes.tolist(), x)
        return reduced if keepdims else Columns(reduced.numbers.squeeze(tuple(axes.tolist())), x.kind)

    def _sum(self, x: Columns, axis: int) -> Columns:
        rows, length = x.moved(axis, -1), x.shape[axis]
        if length <= FEW_TERMS and x.numbers.size > length * FEW_TERMS:
            total = reduce(partial(self.map, "add"), (rows[..., term : term + 1] for term in range(length)))
        else:
            total = self.emit.by_rows("sum", {"x": rows}, 1)
        return total.moved(-1, axis).of_kind(x.kind)

    def MatMul(self, a: Tensor, b: Tensor) -> Columns:
        """A small product of two tensors. One with a weight has become a `linear` before now."""
        if min(len(a.shape), len(b.shape)) < 2:
            raise Unfusable("it multiplies by a vector")
        terms = self.map(
            "multiply", self.emit.columns(a)[..., None, :], self.emit.columns(b).moved(-1, -2)[..., None, :, :]
        )
        return self._sum(terms, -1)[..., 0]

    def GatherElements(self, x: Tensor, indices: Columns, axis: int = 0) -> Columns:
        x, indices = self.emit.columns(x).moved(axis, -1), indices.moved(axis, -1)
        x = x[tuple(map(slice, indices.shape[:-1]))]
        taken = self.emit.by_rows("take", {"indices": indices, "x": x}, indices.shape[-1])
        return taken.moved(-1, axis).of_kind(x.kind)

    def GatherND(self, x: Tensor, indices: Columns, batch_dims: int = 0) -> Columns:
        if indices.shape[-1] != 1:
            raise Unfusable("it indexes several axes at once")
        batch, entry = indices.shape[:batch_dims], x.shape[batch_dims + 1 :]
        operands = {"indices": indices.reshape(*batch, -1), "x": self.emit.columns(x).reshape(*batch, -1)}
        count = int(np.prod(entry))
        taken = self.emit.by_rows("take", operands, operands["indices"].shape[-1] * count, width=count)
        return taken.reshape(*indices.shape[:-1], *entry).of_kind(kind_of(x))

    def Gather(self, x: Tensor, indices: Columns, axis: int = 0) -> Columns:
        if axis % len(x.shape):
            raise Unfusable("it indexes an inner axis")
        return self.GatherND(x, indices[..., None])

    def ScatterElements(
        self, x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
    ) -> Columns:
        if reduction != "none":
            raise Unfusable("it accumulates what it scatters")
        given = {"indices": indices, "x": x, "updates": updates}
        operands = {name: self.emit.columns(each).moved(axis, -1) for name, each in given.items()}
        operands["updates"] = operands["updates"][tuple(map(slice, operands["indices"].shape))]
        return self.emit.by_rows("put", operands, x.shape[axis]).moved(-1, axis).of_kind(kind_of(x))

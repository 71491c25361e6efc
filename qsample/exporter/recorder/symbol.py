"""The symbol that takes a tensor's place.

It carries two real example tensors whose dynamic axes differ. torch itself therefore supplies every result's type and
shape, and an axis is static exactly when the two examples agree on it.
"""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import TYPE_CHECKING, Any, NoReturn

import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

if TYPE_CHECKING:
    from qsample.exporter.recorder.graph import Recorder


class LoweringError(NotImplementedError):
    """The graph could not compute what torch does. Not a TypeError, which torch's operators swallow."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise LoweringError(otherwise)


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    name = str(dtype).removeprefix("torch.").upper()
    return ir.DataType[{"FLOAT32": "FLOAT", "FLOAT64": "DOUBLE"}.get(name, name)]


class _Dynamic:
    """A size known only when the graph runs. Not None, which a slice would take for "to the end"."""

    def __repr__(self) -> str:
        return "dynamic"

    def __index__(self) -> NoReturn:
        raise LoweringError("the size of a dynamic axis would be frozen into the graph")


DYNAMIC = _Dynamic()


class Symbol:
    """Stands in for a tensor, and adds a node to the graph for each thing done to it."""

    device = torch.device("cpu")

    def __init__(self, recorder: "Recorder", value: ir.Value, examples: Sequence[Tensor]) -> None:
        self.recorder = recorder
        self.value = value
        self.examples = examples
        first, second = examples
        self.dtype = first.dtype
        self.shape = tuple(a if a == b else DYNAMIC for a, b in zip(first.shape, second.shape, strict=True))
        if value.type is None:
            value.type = ir.TensorType(onnx_type(self.dtype))
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in self.shape])

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        symbol = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Symbol))
        if function.__name__ in ("branch", "while_any"):
            return getattr(symbol.recorder, function.__name__)(*args)
        return symbol.recorder.apply(function.__name__, function, args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        require(callable(getattr(Tensor, name)), f"Tensor.{name} has no ONNX lowering")
        return partial(self._call, name)

    def __bool__(self) -> NoReturn:
        raise LoweringError("a Python `if` on a tensor would be frozen into the graph: use primitives.branch")

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.apply(name, getattr(Tensor, name), (self, *args), kwargs)


# Those without a lowering are defined too, so that they raise. Python would otherwise turn `+=` into `+`, which other
# names for the tensor do not see, and would iterate by indexing.
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OPERATORS = (
    *(form + name for name in _BINARY for form in ("", "r", "i")),
    *("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "matmul", "rmatmul"),
    *("getitem", "setitem", "iter", "len", "index", "int", "float"),
)
for _name in _OPERATORS:
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._call, f"__{_name}__"))

Operand = Symbol | Tensor  # a tensor that depends on no input is a constant


def examples_of(x: Any) -> Sequence[Any]:
    return x.examples if isinstance(x, Symbol) else (x, x)


def example_shapes(x: Operand) -> list[torch.Size]:
    """The shapes of `x` in the two examples. Unlike `shape`, they tell one dynamic axis from another."""
    return [example.shape for example in examples_of(x)]

"""How the recorder spells each torch operation that the sampler uses, in operators that opsets 18 to 24 share.

A lowering takes the recorder, a stand-in for the result (for its type and shape), and the call's own arguments.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

LOWERINGS: dict[str, Callable[..., Any]] = {}
END = 2**31 - 1


def onnx_type(dtype: Any) -> ir.DataType:
    name = str(dtype).removeprefix("torch.").upper()
    return ir.DataType.FLOAT if name == "FLOAT32" else ir.DataType[name]


def _lowers(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def _elementwise(op_type: str, swap: bool = False) -> Callable[..., Any]:
    # Integer Div truncates, as rounding_mode="trunc" asks. The sampler's Mod has no negative operand.
    return lambda g, out, *args, **_: g.op(op_type, *(g.value(x, out.dtype) for x in (args[::-1] if swap else args)))


def _comparison(op_type: str) -> Callable[..., Any]:
    return lambda g, _, a, b: g.op(op_type, a, g.value(b, a.dtype))


for _name, _op in {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "and": "And", "or": "Or"}.items():
    LOWERINGS[_name] = LOWERINGS[f"__{_name}__"] = _elementwise(_op)
    LOWERINGS[f"__r{_name}__"] = _elementwise(_op, swap=True)
for _name, _op in {"div": "Div", "fmod": "Mod", "minimum": "Min", "maximum": "Max", "exp": "Exp", "log": "Log"}.items():
    LOWERINGS[_name] = _elementwise(_op)
for _name, _op in {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}.items():
    LOWERINGS[f"__{_name}__"] = _comparison(_op)
LOWERINGS["__ne__"] = lambda g, out, a, b: g.op("Not", LOWERINGS["__eq__"](g, out, a, b))
LOWERINGS["__neg__"] = _elementwise("Neg")
LOWERINGS["__invert__"] = _elementwise("Not")
LOWERINGS["isnan"] = lambda g, _, x: g.op("IsNaN", x)
LOWERINGS["cumsum"] = lambda g, _, x, dim: g.op("CumSum", x, dim % len(x.shape))
LOWERINGS["cat"] = lambda g, _, parts, dim: g.op("Concat", *parts, axis=dim)
LOWERINGS["gather"] = lambda g, _, x, dim, index: g.op("GatherElements", x, index, axis=dim)
LOWERINGS["scatter"] = lambda g, _, x, dim, index, new: g.op("ScatterElements", x, index, new, axis=dim)
LOWERINGS["argmax"] = lambda g, _, x, dim, keepdim=False: g.op("ArgMax", x, axis=dim, keepdims=int(keepdim))
LOWERINGS["topk"] = lambda g, _, x, k, sorted=True: g.ops("TopK", [x, [k]], {"sorted": int(sorted)}, 2)


@_lowers("float", "int", "long", "clone")
def _cast(g: Any, out: Any, x: Any) -> Any:
    return g.value(x, out.dtype)


@_lowers("where")
def _where(g: Any, out: Any, condition: Any, a: Any, b: Any) -> Any:
    return g.op("Where", condition, g.value(a, out.dtype), g.value(b, out.dtype))


@_lowers("clamp")
def _clamp(g: Any, out: Any, x: Any, min: Any = None, max: Any = None) -> Any:
    # Not Clip: a bound that it is not given defaults to the largest finite number, which would swallow an infinity.
    for op_type, bound in (("Max", min), ("Min", max)):
        if bound is not None:
            x = g.op(op_type, x, g.value(bound, out.dtype))
    return x


def _reduction(op_type: str) -> Callable[..., Any]:
    def lower(g: Any, _: Any, x: Any, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Any:
        axes = range(len(x.shape)) if dim is None else [dim % len(x.shape)]
        return g.op(op_type, x, list(axes), keepdims=int(keepdim))

    return lower


LOWERINGS.update(sum=_reduction("ReduceSum"), amax=_reduction("ReduceMax"), amin=_reduction("ReduceMin"))


@_lowers("split")
def _split(g: Any, _: Any, x: Any, sizes: int | list[int], dim: int) -> Any:
    sizes = [sizes] * (x.shape[dim] // sizes) if isinstance(sizes, int) else sizes
    return g.ops("Split", [x, sizes], {"axis": dim}, len(sizes))


@_lowers("pad")
def _pad(g: Any, out: Any, x: Any, pad: tuple[int, int], mode: str = "constant", value: float | None = None) -> Any:
    pads = [0] * (2 * len(x.shape) - 1) + [pad[1]]
    return g.op("Pad", x, pads, g.value(value or 0, out.dtype)) if pad[1] else x.value


@_lowers("flatten", "unflatten", "view_as")
def _reshape(g: Any, out: Any, x: Any, *args: Any) -> Any:
    if x.shape == out.shape:
        return x.value
    kept = 0  # leading axes that stay as they are, which Reshape copies when given a 0
    while kept < len(out.shape) - 1 and [e.shape[kept : kept + 1] for e in x.examples] == [
        e.shape[kept : kept + 1] for e in out.examples
    ]:
        kept += 1
    rest = [-1 if size is None else size for size in out.shape[kept:]]
    if rest.count(-1) < 2:
        return g.op("Reshape", x, [0] * kept + rest)
    if isinstance(args[0], int):  # flatten(0, 1)
        return g.op("Reshape", x, g.op("Concat", [-1], g.op("Shape", x, start=2), axis=0))
    return g.op("Reshape", x, g.op("Shape", *args))


@_lowers("expand_as")
def _expand_as(g: Any, out: Any, x: Any, like: Any) -> Any:
    return x.value if x.shape == out.shape else g.op("Expand", x, g.op("Shape", like))


@_lowers("zeros_like", "full_like")
def _full_like(g: Any, out: Any, like: Any, fill: float = 0, dtype: Any = None) -> Any:
    shape = g.op("Shape", like) if None in out.shape else list(out.shape)
    return g.op("Expand", g.value(fill, out.dtype), shape)


@_lowers("columns")
def _columns(g: Any, out: Any, x: Any) -> Any:
    size = x.shape[-1] or g.op("Gather", g.op("Shape", x), len(x.shape) - 1)
    return g.op("Cast", g.op("Range", 0, size, 1), to=int(ir.DataType.INT32))


@_lowers("take_blocks")
def _take_blocks(g: Any, out: Any, table: Any, index: Any) -> Any:
    # TensorRT's GatherND takes one batch axis at most.
    flat = g.op("GatherND", table.flatten(0, 1), index.flatten(0, 1)[..., None], batch_dims=1)
    if None in out.shape[1:]:
        return g.op("Reshape", flat, g.op("Concat", g.op("Shape", index), [out.shape[-1]], axis=0))
    return g.op("Reshape", flat, [-1, *out.shape[1:]])


@_lowers("__getitem__")
def _index(g: Any, out: Any, x: Any, key: Any) -> Any:
    key = list(key) if isinstance(key, tuple) else [key]
    if hasattr(key[0], "dtype"):
        return g.op("Gather", x, key[0]) if len(key) == 1 else _gather_pairs(g, x, *key)
    if any(item is Ellipsis for item in key):
        at = key.index(Ellipsis)
        key[at : at + 1] = [slice(None)] * (len(x.shape) - sum(item is not None for item in key) + 1)

    value, dropped = x.value, []
    for axis, item in enumerate(item for item in key if item is not None):
        if isinstance(item, int):
            dropped.append(axis)
            item = slice(item, item + 1 or None)
        size = x.shape[axis]
        if item != slice(None) and (size is None or len(range(size)[item]) < size):
            value = g.op("Slice", value, [item.start or 0], [item.stop or END], [axis])
    if dropped:
        value = g.op("Squeeze", value, dropped)
    added = [axis for axis, item in enumerate(item for item in key if not isinstance(item, int)) if item is None]
    return g.op("Unsqueeze", value, added) if added else value


def _gather_pairs(g: Any, table: Any, rows: Any, columns: Any) -> Any:
    """`table[rows, columns]`."""
    return g.op("GatherND", table, torch.cat([rows.expand_as(columns)[..., None], columns[..., None]], -1))

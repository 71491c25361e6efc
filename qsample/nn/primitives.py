"""The few steps of the sampler that are one ONNX operator but not one torch operator.

Each is plain Python when run, and takes part in `__torch_function__` so that the exporter's recorder can replace it.
Under `torch.export`, control flow calls the operators behind `torch.cond` and `torch.while_loop`, so a body may read
tensors only through its arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Tensors = tuple[Tensor, ...]


def _recordable(function: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(first: Any, *rest: Any) -> Any:
        if isinstance(first, Tensor):
            return function(first, *rest)
        return first.__torch_function__(function, (), (first, *rest))

    return dispatch


def _flatten(operands: Any) -> tuple[Tensors, Callable[[Tensors], Any]]:
    """The distinct tensors in a nest of tuples, and a function that rebuilds the nest around their stand-ins."""
    leaves, spec = pytree.tree_flatten(operands)
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}

    def rebuild(stand_ins: Tensors) -> Any:
        by_id = dict(zip(tensors, stand_ins, strict=True))
        return pytree.tree_unflatten([by_id.get(id(leaf), leaf) for leaf in leaves], spec)

    return tuple(tensors.values()), rebuild


@_recordable
def branch(condition: Tensor, yes: Callable[..., Tensors], no: Callable[..., Tensors], *operands: Any) -> Tensors:
    """`If`."""
    if not torch.compiler.is_exporting():
        return yes(*operands) if condition else no(*operands)
    flat, rebuild = _flatten(operands)
    return torch.ops.higher_order.cond(condition, lambda *a: yes(*rebuild(a)), lambda *a: no(*rebuild(a)), flat)


@_recordable
def while_any(flags: Tensor, carried: Tensors, body: Callable[..., Tensors], *operands: Any) -> Tensors:
    """`Loop`: `while flags.any(): flags, *carried = body(flags, *carried, *operands)`. Returns `carried`."""
    state = (flags, *carried)
    if not torch.compiler.is_exporting():
        while state[0].any():
            state = body(*state, *operands)
        return state[1:]
    flat, rebuild = _flatten(operands)
    state, n = tuple(x.clone(memory_format=torch.contiguous_format) for x in state), len(state)
    loop = torch.ops.higher_order.while_loop
    return loop(lambda *a: anywhere(a[0]), lambda *a: body(*a[:n], *rebuild(a[n:])), state, flat)[1:]


@_recordable
def columns(x: Tensor) -> Tensor:
    """0, 1, 2, ... along the last axis of `x`, whose size may be dynamic."""
    return torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)


@_recordable
def take_blocks(table: Tensor, index: Tensor) -> Tensor:
    """The blocks `index` [B, T, N] of `table` [B, T, blocks, width], copied whole and not element by element."""
    return table.gather(2, index[..., None].expand(-1, -1, -1, table.shape[-1]))


def anywhere(flags: Tensor) -> Tensor:
    """`flags.any()`, without the boolean reduction that TensorRT lacks."""
    return flags.float().sum() > 0

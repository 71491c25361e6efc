"""The few steps of the sampler that are one ONNX operator but not one torch operator.

Each is plain Python when run, and takes part in `__torch_function__` so that the exporter's recorder can replace it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


def _recordable(function: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(first: Any, *rest: Any) -> Any:
        if isinstance(first, Tensor):
            return function(first, *rest)
        return first.__torch_function__(function, (), (first, *rest))

    return dispatch


@_recordable
def branch(condition: Tensor, yes: Callable[[], Tensors], no: Callable[[], Tensors]) -> Tensors:
    """Return `yes()` if `condition` holds, and otherwise `no()`. It is recorded as ONNX's `If`."""
    return yes() if condition else no()


@_recordable
def while_any(flags: Tensor, carried: Tensors, body: Callable[..., Tensors]) -> Tensors:
    """Run `while flags.any(): flags, *carried = body(flags, *carried)` as ONNX's `Loop`, and return `carried`."""
    state = (flags, *carried)
    while state[0].any():
        state = body(*state)
    return state[1:]


@_recordable
def columns(x: Tensor) -> Tensor:
    """The indices 0, 1, 2, ... along the last axis of `x`, whose size may be dynamic."""
    return torch.arange(x.shape[-1], dtype=torch.int32, device=x.device)


@_recordable
def take_blocks(table: Tensor, index: Tensor) -> Tensor:
    """The blocks `index` [B, T, N] of `table` [B, T, blocks, width], copied whole and not element by element."""
    return table.gather(2, index[..., None].expand(-1, -1, -1, table.shape[-1]))


def anywhere(flags: Tensor) -> Tensor:
    """`flags.any()`, without the boolean reduction that TensorRT lacks."""
    return flags.float().sum() > 0

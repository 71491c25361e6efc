"""Complex numbers as two real tensors, for a trace: Llama 4 rotates by them, and torch cannot export that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Complex:
    """With as much arithmetic as a rotary embedding needs."""

    def __init__(self, real: Tensor, imaginary: Tensor) -> None:
        self.real, self.imaginary = real, imaginary

    def __getitem__(self, index: Any) -> "_Complex":
        return _Complex(self.real[index], self.imaginary[index])

    def __mul__(self, other: "_Complex | float") -> "_Complex":
        if not isinstance(other, _Complex):
            return _Complex(self.real * other, self.imaginary * other)
        real = self.real * other.real - self.imaginary * other.imaginary
        return _Complex(real, self.real * other.imaginary + self.imaginary * other.real)

    def to(self, device: torch.device) -> "_Complex":
        return _Complex(self.real.to(device), self.imaginary.to(device))

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        """Having one lets it be an argument of torch's functions."""
        return NotImplemented


_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.polar: lambda size, angle: _Complex(size * angle.cos(), size * angle.sin()),
    torch.view_as_complex: lambda x: _Complex(x[..., 0], x[..., 1]),
    torch.view_as_real: lambda x: torch.stack([x.real, x.imaginary], -1),
}


class RealNumbers(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _STAND_INS.get(function, function)(*args, **(kwargs or {}))

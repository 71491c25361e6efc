"""Norms, rotary embedding and gated activations, each as one operator.

Run eagerly, these functions define the operators. In a trace each leaves a marker: a single node that every target
lowers to the best kernel it has.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

NORM = "Norm"  # inputs: x, scale, and a bias if there is one
ROTARY = "Rotary"  # inputs: x, positions, cos, sin
GATE = "Gate"  # inputs: x, and a factor if there is one
CLAMPED_SILU = "clamped_silu"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def _marker(name: str, x: Tensor, *others: Tensor, **settings: Any) -> Tensor:
    return torch.onnx.ops.symbolic(f"qsample::{name}", (x, *others), settings, dtype=x.dtype, shape=x.shape)


def normalize(x: Tensor, scale: Tensor, epsilon: float, bias: Tensor | None = None, centred: bool = False) -> Tensor:
    """RMSNorm over the last axis of `x`, or LayerNorm if it is `centred`. The statistics are taken in float32."""
    if torch.onnx.is_in_onnx_export():
        return _marker(NORM, x, scale, *([] if bias is None else [bias]), epsilon=float(epsilon), centred=int(centred))
    wide = x.float() - x.float().mean(-1, keepdim=True) if centred else x.float()
    scaled = (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()).to(x.dtype) * scale
    return scaled if bias is None else scaled + bias


def rotated_columns(half: int, interleaved: bool) -> tuple[slice, slice]:
    """The columns of a head that hold the first, and the second, of each of `half` rotated pairs."""
    return (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding of `x` [B, S, heads, head size], whose tokens are at `positions` [B, S].

    `cos` and `sin` are float32 tables [C, pairs]. If the pairs do not fill a head, its other columns stay as they are.
    """
    if torch.onnx.is_in_onnx_export():
        return _marker(ROTARY, x, positions, cos, sin, interleaved=int(interleaved), size=x.shape[3])
    first, second = rotated_columns(cos.shape[1], interleaved)
    cos, sin, result = cos[positions][:, :, None], sin[positions][:, :, None], x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., second] * cos + x[..., first] * sin
    return result


def activate(x: Tensor, activation: str) -> Tensor:
    """One of `ACTIVATIONS`. If the result is only multiplied, the exporter makes that factor part of the marker."""
    return _marker(GATE, x, activation=activation) if torch.onnx.is_in_onnx_export() else ACTIVATIONS[activation](x)


def gate_clamped(x: Tensor, factor: Tensor, alpha: float, limit: float) -> Tensor:
    """The gate of gpt-oss: a SiLU that is steeper by `alpha`, of inputs that are clamped to `limit`."""
    if torch.onnx.is_in_onnx_export():
        return _marker(GATE, x, factor, activation=CLAMPED_SILU, alpha=float(alpha), limit=float(limit))
    x = x.clamp(max=limit)
    return x * (x * alpha).sigmoid() * (factor.clamp(-limit, limit) + 1)

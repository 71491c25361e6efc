"""The one attention function that every family goes through: write to the slot's cache, then attend over it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsample.errors import QsampleError

NAME = "qsample"
# Arguments that models pass along and that do not change the result.
_HARMLESS = frozenset({"dropout", "position_ids", "use_cache", "output_attentions", "output_router_logits"})


class Layer(NamedTuple):
    heads: int  # of keys and values
    size: int
    scale: float
    window: int | None
    softcap: float | None


@dataclass
class Step:
    """What the layers of one forward pass share. It reaches them as a keyword argument of the model."""

    start: Tensor  # [B] int64
    positions: Tensor  # [B, S]
    caches: list[Tensor]  # key and value of each layer in turn, [B, heads, C, head size]; empty when probing
    layers: list[Layer] = field(default_factory=list)  # those met so far
    masks: dict[int | None, Tensor] = field(default_factory=dict)
    hidden: list[Tensor] = field(default_factory=list)  # the head's input [B, S, H], once the last layer has run

    def mask(self, window: int | None) -> Tensor:
        """[B, 1, S, C]: which cache entries each new token sees."""
        if window not in self.masks:
            entry = torch.arange(self.caches[0].shape[2], dtype=torch.int32, device=self.positions.device)
            position = self.positions[:, None, :, None]
            visible = entry <= position
            self.masks[window] = visible & (entry > position - window) if window else visible
        return self.masks[window]


def cached_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    qsample_step: Step | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [B, heads, S, head size] in, [B, S, heads, head size] out."""
    step = qsample_step
    if step is None:
        raise QsampleError(f"{type(module).__name__} is not given the model's keyword arguments")
    width = value.shape[-1]
    if width < key.shape[-1]:  # DeepSeek's values are narrower than its keys, and the kernels take one size
        value = nn.functional.pad(value, (0, key.shape[-1] - width))
    layer, scale = len(step.layers), query.shape[-1] ** -0.5 if scaling is None else scaling
    step.layers.append(Layer(key.shape[1], key.shape[3], scale, sliding_window, softcap))
    if not step.caches:
        _check_supported(module, key, value, attention_mask, rest)
        return (query + (key + value).sum())[..., :width].transpose(1, 2), None  # any result of the right shape will do

    keys = step.caches[2 * layer] = _write(step.caches[2 * layer], key, step.start)
    values = step.caches[2 * layer + 1] = _write(step.caches[2 * layer + 1], value, step.start)
    mask = step.mask(sliding_window)
    if torch.onnx.is_in_onnx_export():
        attended = torch.onnx.ops.symbolic(
            "Attention",
            (query, keys, values, mask),
            {"scale": float(scale), "softcap": float(softcap or 0)},
            dtype=query.dtype,
            shape=query.shape,
            metadata_props={"qsample.window": str(sliding_window or 0)},
        )
    else:
        live = int(step.positions.max()) + 1
        attended = _attend(query, keys[:, :, :live], values[:, :, :live], mask[..., :live], scale, softcap)
    return (attended[..., :width] if width < key.shape[-1] else attended).transpose(1, 2), None


def _write(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            "TensorScatter", (cache, new, start), {"axis": -2}, dtype=cache.dtype, shape=cache.shape
        )
    places = start[:, None] + torch.arange(new.shape[2], device=new.device)
    return cache.scatter_(2, places[:, None, :, None].expand_as(new), new)


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = query.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].transpose(-1, -2) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = scores.float().masked_fill(~mask[:, None], float("-inf")).softmax(-1).to(query.dtype)
    return (weights @ values[:, :, None]).flatten(1, 2)


def _check_supported(module: nn.Module, key: Tensor, value: Tensor, mask: Tensor | None, rest: dict[str, Any]) -> None:
    extras = sorted(name for name, given in rest.items() if isinstance(given, Tensor) and name not in _HARMLESS)
    if mask is not None:
        extras.append("a mask or bias of its own")
    if not getattr(module, "is_causal", True):
        extras.append("attention to later tokens")
    if key.shape != value.shape:
        extras.append("values that are larger than the keys")
    if extras:
        raise QsampleError(f"{type(module).__name__} needs what the graph's attention lacks: {', '.join(extras)}")

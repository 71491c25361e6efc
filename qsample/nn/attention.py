"""The one attention function that every family goes through: write to the slot's cache, then attend over it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from qsample.errors import QsampleError
from qsample.nn.step import Step, current_step
from qsample.signature import Cache, CrossAttentionCache

NAME, _ENCODER_NAME = "qsample", "qsample-encoder"
# Metadata keys of an Attention node, whose inputs are the query, the keys, the values, the mask, and any sinks.
WINDOW = "qsample.window"  # the size of the window, or 0 for none
CHUNKED = "qsample.chunked"  # the window does not slide: a token sees back to the last multiple of its size
SEES_AHEAD = "qsample.sees_ahead"  # a token of an image also sees the rest of its tile
ATTEND_ALL = "AttendAll"  # a marker of (query, keys, values), in which every token sees every key
# Arguments that models pass along and that do not change the result.
_HARMLESS = frozenset({"dropout", "position_ids", "use_cache", "output_attentions", "output_router_logits"})


def cached_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [B, heads, S, head size] in, [B, S, heads, head size] out.

    `s_aux` holds each head's sink: a score that takes its share of the softmax, and has no value.
    """
    step = current_step()
    if step is None:
        raise QsampleError("this model has qsample's attention function: call the SamplingLM that wraps it")
    width, scale = value.shape[-1], query.shape[-1] ** -0.5 if scaling is None else scaling
    if cache := step.cross_attention.get(module):
        return _attend_to_audio(step, cache, query, scale), None
    if width < key.shape[-1]:  # DeepSeek's values are narrower than its keys, and the kernels take one size
        value = nn.functional.pad(value, (0, key.shape[-1] - width))
    chunk = _chunk_size(module, step)
    window, is_chunked = chunk or sliding_window, chunk is not None
    at = step.claim(Cache(key.shape[1], step.capacity, key.shape[3], window), scale, softcap, is_chunked, s_aux is None)
    query = _tuned(module, query, step)
    if step.is_probing:
        _check_supported(module, key, value, attention_mask, rest)
        return (query + (key + value).sum())[..., :width].transpose(1, 2), None

    keys = step.state[at] = _write(step.state[at], key, step.start)
    values = step.state[at + 1] = _write(step.state[at + 1], value, step.start)
    mask = _mask(step, window, is_chunked)
    if torch.onnx.is_in_onnx_export():
        marks = {CHUNKED: is_chunked, SEES_AHEAD: step.remaining is not None}
        attended = torch.onnx.ops.symbolic(
            "Attention",
            (query, keys, values, mask, *([] if s_aux is None else [s_aux])),
            {"scale": float(scale), "softcap": float(softcap or 0)},
            dtype=query.dtype,
            shape=query.shape,
            metadata_props={WINDOW: str(window or 0)} | {name: "" for name, is_set in marks.items() if is_set},
        )
    else:
        live = int(step.positions.max()) + 1
        attended = _attend(query, keys[:, :, :live], values[:, :, :live], mask[..., :live], scale, softcap, s_aux)
    return (attended[..., :width] if width < key.shape[-1] else attended).transpose(1, 2), None


def attend_all(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attention with no mask, in the shapes of transformers' attention interface."""
    if not torch.onnx.is_in_onnx_export():
        return nn.functional.scaled_dot_product_attention(query, keys, values, scale=scale).transpose(1, 2)
    attended = torch.onnx.ops.symbolic(
        f"qsample::{ATTEND_ALL}", (query, keys, values), {"scale": float(scale)}, dtype=query.dtype, shape=query.shape
    )
    return attended.transpose(1, 2)


def attending_to_all() -> str:
    """Register `attend_all` with transformers, for an encoder, and return its name there."""
    from transformers import AttentionInterface

    AttentionInterface.register(_ENCODER_NAME, _encoder_attention)
    return _ENCODER_NAME


def _encoder_attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    return attend_all(query, key, value, scaling), None


def _attend_to_audio(step: Step, cache: CrossAttentionCache, query: Tensor, scale: float) -> Tensor:
    at = step.claim(cache, scale)
    return query.transpose(1, 2) if step.is_probing else attend_all(query, step.state[at], step.state[at + 1], scale)


def _chunk_size(module: Any, step: Step) -> int | None:
    config = getattr(module, "config", None)
    size = getattr(config, "attention_chunk_size", None)
    if config is None or size is None or size >= step.context:
        return None
    return size if config.layer_types[module.layer_idx] == "chunked_attention" else None


def tunes_temperature(module: Any) -> bool:
    """Whether `module` is one of Llama 4's unrotated layers, which sharpen their attention by position."""
    config = getattr(module, "config", None)
    return bool(getattr(config, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def _tuned(module: Any, query: Tensor, step: Step) -> Tensor:
    if not tunes_temperature(module) or module.floor_scale > step.context:
        return query
    count = max(step.capacity, step.context) // module.floor_scale + 1
    factors = [math.log1p(period) * module.attn_scale + 1 for period in range(count)]
    periods = torch.div(step.positions + 1, module.floor_scale, rounding_mode="trunc").long()
    by_position = nn.functional.embedding(periods, torch.tensor(factors, device=query.device)[:, None])
    return (query * by_position[:, None]).to(query.dtype)


def _mask(step: Step, window: int | None, is_chunked: bool) -> Tensor:
    """The mask [B, 1, S, C] of the cache entries that each new token sees."""
    if (window, is_chunked) not in step.masks:
        entry = torch.arange(step.capacity, dtype=torch.int32, device=step.positions.device)
        position = step.positions[:, None, :, None]
        ahead = None if step.remaining is None else (step.remaining[:, None] - 1).clamp(min=0).int()
        visible = entry <= (position if ahead is None else position + ahead)
        if window and is_chunked:
            visible = visible & (entry >= position - position % window)
        elif window:
            visible = visible & (entry > position - window)
        step.masks[window, is_chunked] = visible
    return step.masks[window, is_chunked]


def _write(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            "TensorScatter", (cache, new, start), {"axis": -2}, dtype=cache.dtype, shape=cache.shape
        )
    places = start[:, None] + torch.arange(new.shape[2], device=new.device)
    return cache.scatter_(2, places[:, None, :, None].expand_as(new), new)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    scores = query.unflatten(1, (keys.shape[1], -1)) @ keys[:, :, None].transpose(-1, -2) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.float().masked_fill(~mask[:, None], float("-inf"))
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(keys.shape[1], -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].to(query.dtype)
    return (weights @ values[:, :, None]).flatten(1, 2)


def _check_supported(module: nn.Module, key: Tensor, value: Tensor, mask: Tensor | None, rest: dict[str, Any]) -> None:
    if mask is not None:
        reason = "adds a bias or a mask of its own to the scores"
    elif not getattr(module, "is_causal", True):
        reason = "looks at later tokens too, so it cannot generate from a cache"
    elif key.shape != value.shape:
        reason = "has values that are wider than its keys"
    elif any(isinstance(given, Tensor) and name not in _HARMLESS for name, given in rest.items()):
        reason = "weighs or selects tokens by more than their keys and a window"
    else:
        return
    raise QsampleError(f"this model cannot be exported: its attention ({type(module).__name__}) {reason}")

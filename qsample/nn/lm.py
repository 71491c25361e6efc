"""An unmodified transformers model, with a cache per slot and the sampler behind it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from qsample.bundle.layout import cache_length
from qsample.bundle.vision import Vision
from qsample.errors import ParameterError, QsampleError
from qsample.nn import attention
from qsample.nn.experts import other_mixtures, use_experts
from qsample.nn.mtp import MtpHead
from qsample.nn.recurrence import use_slot_state
from qsample.nn.sampler import Sampler
from qsample.nn.step import Step
from qsample.options import MAX_CONTEXT
from qsample.signature import (
    BY_TOKEN,
    IMAGE_EMBEDDINGS,
    IMAGE_REMAINING,
    Cache,
    LayerState,
    Role,
    model_signature,
    with_hidden_states,
    with_images,
)

DEFAULT_CONTEXT = 2048
PICK = "qsample.pick"  # marks the node that keeps only the positions to be sampled


class Decoder(nn.Module):
    """The model alone: tokens and state in, logits and state out."""

    def __init__(self, model: Any, max_context: int, sees_ahead: bool = False) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(attention.NAME, attention.cached_attention)
        model.set_attn_implementation(attention.NAME)
        use_experts(model)
        use_slot_state(model)
        self.rotaries = [
            module for module in model.modules() if isinstance(getattr(module, "rope_type", 0), dict | str)
        ]
        self.model = model.eval()
        self.max_context, self.sees_ahead = max_context, sees_ahead
        self.capacity = cache_length(max_context)
        self.longest = longest_context(model.config.get_text_config(), max_context)
        self.states = self.probe()

    def forward(
        self, ids: Tensor, start: Tensor, counts: Tensor, sampled: Tensor, state: Sequence[Tensor], **extra: Tensor
    ) -> tuple[Tensor, Step]:
        """Compute logits at the positions `sampled` [B, T]. Run eagerly, this updates the caches in place.

        `extra` has the inputs with a row for each token.
        """
        positions = start + torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device)
        step = Step(start[:, 0].long(), counts, positions, self.longest, self.capacity, list(state))
        images, remaining = extra.pop(IMAGE_EMBEDDINGS, None), extra.pop(IMAGE_REMAINING, None)
        step.remaining = remaining if self.sees_ahead else None

        def put_images(_table: nn.Module, _ids: tuple[Tensor], text: Tensor) -> Tensor:
            return (
                text if images is None or remaining is None else torch.where(remaining > 0, images.to(text.dtype), text)
            )

        def keep_sampled(_head: nn.Module, args: tuple[Tensor]) -> Tensor:
            step.hidden.append(args[0])
            return _pick(args[0], sampled)

        # A hook and not `logits_to_keep`, whose take_along_dim freezes the batch and sequence axes when traced.
        picking = self.model.get_output_embeddings().register_forward_pre_hook(keep_sampled)
        embedding = self.model.get_input_embeddings().register_forward_hook(put_images)
        with embedding, picking, self._ignoring_length(), other_mixtures(self.model), step.running():
            output = self.model(
                input_ids=ids.clamp(0, self.model.get_input_embeddings().num_embeddings - 1),  # padding may be anything
                position_ids=positions.clamp(max=self.longest - 1).long(),
                use_cache=False,
                **extra,
            )
        return output.logits.float(), step

    @torch.no_grad()
    def probe(self) -> list[LayerState]:
        """Run one token with no state, to see what each layer asks for."""
        zero = torch.zeros(1, 1, dtype=torch.int32, device=self.model.device)
        states = [kind for kind, _ in self(zero, zero, zero, zero, [])[1].met]
        has_cache = any(isinstance(kind, Cache) for kind in states)
        if not has_cache or len(states) < self.model.config.get_text_config().num_hidden_layers:
            raise QsampleError(
                f"{type(self.model).__name__} cannot be exported: qsample keeps each layer's memory of earlier tokens "
                "through transformers' attention interface, and this model has layers that do not use it"
            )
        return states

    @contextmanager
    def _ignoring_length(self) -> Iterator[None]:
        """Switch off what transformers decides by the length of a whole batch, which a trace would freeze."""
        with ExitStack() as stack:
            for module in filter(attention.tunes_temperature, self.model.modules()):  # `attention` does it by row
                stack.enter_context(patch.object(module, "attn_temperature_tuning", False))
            for module in self.rotaries:
                stack.enter_context(patch.object(module, "rope_type", _fixed_rope(module.rope_type)))
            yield


def _pick(hidden: Tensor, positions: Tensor) -> Tensor:
    """The `positions` [B, T] of `hidden` [B, S, H]."""
    index = positions.long()[..., None].expand(-1, -1, hidden.shape[-1])
    if not torch.onnx.is_in_onnx_export():
        return hidden.gather(1, index)
    return torch.onnx.ops.symbolic(
        "GatherElements", (hidden, index), {"axis": 1}, dtype=hidden.dtype, shape=index.shape, metadata_props={PICK: ""}
    )


def _fixed_rope(kind: Any) -> Any:
    """Dynamic and long RoPE choose their frequencies by length, but within `context_limit` they are the default's."""
    if isinstance(kind, dict):
        return {layer_type: _fixed_rope(each) for layer_type, each in kind.items()}
    return "default" if kind in ("dynamic", "longrope") else kind


def _limits(config: Any) -> tuple[int | None, int | None, str]:
    """The longest context that a model can serve and the one that it states, if it has any, and the reason."""
    limit, why = getattr(config, "max_position_embeddings", None), "the model's limit"
    rope, usual = getattr(config, "rope_parameters", None) or {}, limit
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") == "yarn" and usual:  # Qwen's cards add it, and leave the stated length as it was
            limit = max(usual, int((each.get("factor") or 1) * (each.get("original_max_position_embeddings") or usual)))
        if each.get("rope_type") == "longrope":
            limit = usual = each.get("original_max_position_embeddings") or config.original_max_position_embeddings
            why = "where its RoPE switches frequencies, which would invalidate the cached keys"
    return limit, usual, why


def longest_context(config: Any, exported: int) -> int:
    """The model's own context. A trace holds for all of it, except in the length of its caches and tables."""
    return max(exported, min(_limits(config)[0] or 0, MAX_CONTEXT))


def context_limit(config: Any, asked: int | None) -> int:
    """The context length to export: `asked` if the model can serve it, by default 2048 or the model's limit."""
    limit, usual, why = _limits(config)
    if asked is not None and limit is not None and asked > limit:
        raise ParameterError(f"max_context must be at most {limit} ({why}), got {asked}")
    return asked or min(DEFAULT_CONTEXT, usual or DEFAULT_CONTEXT)


def sampled_positions(inputs: Mapping[str, Tensor]) -> Tensor:
    """The columns [B, T] of `input_ids` that need logits: the last settled token, then each draft."""
    last = inputs["num_tokens"] - 1
    if "num_drafts" not in inputs:
        return last.clamp(min=0)
    step = torch.arange(inputs["mask_index"].shape[1], dtype=torch.int32, device=last.device)
    return torch.minimum(last - inputs["num_drafts"] + step, last).clamp(min=0)


class SamplingLM(nn.Module):
    """Token ids in, next token ids out. Takes and returns dicts of tensors, named as in `self.signature`.
    It also returns the `logits`, which the exported graph keeps to itself. `hidden_states` adds that output,
    and `vision` adds the inputs for images.

    It switches `model` to qsample's attention function; `model.set_attn_implementation("sdpa")` switches it back.
    """

    def __init__(
        self,
        model: Any,
        sampler: Sampler | None = None,
        *,
        max_context: int | None = None,
        hidden_states: bool = False,
        vision: Vision | None = None,
    ) -> None:
        super().__init__()
        context = context_limit(model.config.get_text_config(), max_context)
        self.decoder = Decoder(model, context, sees_ahead=vision is not None and vision.sees_ahead)
        self.sampler = sampler or Sampler(model.config.get_text_config().vocab_size)
        dtype = str(model.dtype).removeprefix("torch.")
        self.signature = model_signature(self.sampler.signature, self.decoder.states, dtype)
        if isinstance(model, MtpHead):
            self.sampler._ahead = 1
        if hidden_states or isinstance(model, MtpHead):
            width = model.get_output_embeddings().weight.shape[1]
            self.signature = with_hidden_states(self.signature, width, as_input=isinstance(model, MtpHead))
        if vision is not None:
            self.signature = with_images(self.signature, model.get_input_embeddings().embedding_dim)
        self.cache_ports = tuple(port for port in self.signature.state if port.role != Role.HISTORY)

    def logits(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The first half of `forward`: `logits` and the model's new state."""
        caches = [inputs[port.name] for port in self.cache_ports]
        extra = {name: inputs[name] for name in BY_TOKEN if name in inputs}
        logits, step = self.decoder(
            inputs["input_ids"],
            inputs["start_position"],
            inputs["num_tokens"],
            sampled_positions(inputs),
            caches,
            **extra,
        )
        outputs = {port.output: new for port, new in zip(self.cache_ports, step.state, strict=True) if port.output}
        if self.signature.has_hidden_states:
            outputs["hidden_states"] = step.hidden[0].float()
        return {"logits": logits} | outputs

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.logits(inputs)
        return self.sampler({**inputs, "logits": outputs["logits"]}) | outputs

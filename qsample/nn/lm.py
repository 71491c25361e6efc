"""An unmodified transformers model, with a cache per slot and the sampler behind it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qsample.errors import ParameterError, QsampleError
from qsample.nn import attention
from qsample.nn.experts import use_every_expert
from qsample.nn.mtp import MtpHead
from qsample.nn.sampler import Sampler
from qsample.signature import MAX_CHUNK, model_signature, with_hidden_states

DEFAULT_CONTEXT = 2048


class Decoder(nn.Module):
    """The model alone: tokens and caches in, logits and caches out."""

    def __init__(self, model: Any, max_context: int) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(attention.NAME, attention.cached_attention)
        model.set_attn_implementation(attention.NAME)
        use_every_expert(model)
        _pin_rope(model)
        self.model = model.eval()
        self.max_context = max_context
        # Room for a whole padded chunk after the last real token, so that no write can run past the end.
        length = max_context + min(max_context, MAX_CHUNK) - 1
        self.layers = self.probe()
        self.cache_shapes = [(layer.heads, length, layer.size) for layer in self.layers]

    def forward(
        self, ids: Tensor, start: Tensor, sampled: Tensor, caches: Sequence[Tensor], **extra: Tensor
    ) -> tuple[Tensor, attention.Step]:
        """`sampled` [B, T] says which of the S positions get logits. Run eagerly, it updates `caches` in place."""
        positions = start + torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device)
        step = attention.Step(start[:, 0].long(), positions, list(caches))

        def keep_sampled(_head: nn.Module, args: tuple[Tensor]) -> Tensor:
            step.hidden.append(args[0])
            return args[0].gather(1, sampled.long()[..., None].expand(-1, -1, args[0].shape[-1]))

        # A hook and not `logits_to_keep`, whose take_along_dim freezes the batch and sequence axes when traced.
        with self.model.get_output_embeddings().register_forward_pre_hook(keep_sampled):
            output = self.model(
                input_ids=ids.clamp(0, self.model.get_input_embeddings().num_embeddings - 1),  # padding may be anything
                position_ids=positions.clamp(max=self.max_context - 1).long(),
                use_cache=False,
                qsample_step=step,
                **extra,
            )
        return output.logits.float(), step

    @torch.no_grad()
    def probe(self) -> list[attention.Layer]:
        """Run one token without a cache, to see what each layer asks of attention."""
        zero = torch.zeros(1, 1, dtype=torch.int32, device=self.model.device)
        layers = self(zero, zero, zero, [])[1].layers
        if len(layers) != self.model.config.get_text_config().num_hidden_layers:
            raise QsampleError(
                f"{type(self.model).__name__} has layers that do not use transformers' attention interface, "
                "so their state cannot be kept in the graph's cache"
            )
        return layers


def _pin_rope(model: nn.Module) -> None:
    """Dynamic and long RoPE look at the length to choose their frequencies. Within `context_limit` it never changes."""

    def pinned(kind: str) -> str:
        return "default" if kind in ("dynamic", "longrope") else kind

    for module in model.modules():
        if isinstance(kind := getattr(module, "rope_type", None), dict | str):
            vars(module)["rope_type"] = (
                pinned(kind) if isinstance(kind, str) else {k: pinned(v) for k, v in kind.items()}
            )


def context_limit(config: Any, asked: int | None) -> int:
    """`asked` if the model can serve it, by default 2048 or the model's limit."""
    limit, why = getattr(config, "max_position_embeddings", None), "the model's limit"
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") == "longrope":
            limit = each.get("original_max_position_embeddings") or config.original_max_position_embeddings
            why = "where its RoPE switches frequencies, which would invalidate the cached keys"
    if asked is not None and limit is not None and asked > limit:
        raise ParameterError(f"max_context must be at most {limit} ({why}), got {asked}")
    return asked or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)


def sampled_positions(inputs: Mapping[str, Tensor]) -> Tensor:
    """[B, T]: the columns of `input_ids` that need logits: the last settled token, then each draft."""
    last = inputs["num_tokens"] - 1
    if "num_drafts" not in inputs:
        return last.clamp(min=0)
    step = torch.arange(inputs["mask_index"].shape[1], dtype=torch.int32, device=last.device)
    return torch.minimum(last - inputs["num_drafts"] + step, last).clamp(min=0)


class SamplingLM(nn.Module):
    """Token ids in, next token ids out. Takes and returns dicts of tensors, named as in `self.signature`.
    It also returns the `logits`, which the exported graph keeps to itself. `hidden_states` adds that output.

    It switches `model` to qsample's attention function; `model.set_attn_implementation("sdpa")` switches it back.
    """

    def __init__(
        self, model: Any, sampler: Sampler | None = None, *, max_context: int | None = None, hidden_states: bool = False
    ) -> None:
        super().__init__()
        self.decoder = Decoder(model, context_limit(model.config.get_text_config(), max_context))
        self.sampler = sampler or Sampler(model.config.get_text_config().vocab_size)
        dtype = str(model.dtype).removeprefix("torch.")
        self.signature = model_signature(self.sampler.signature, self.decoder.cache_shapes, dtype)
        if isinstance(model, MtpHead):
            self.sampler._ahead = 1
        if hidden_states or isinstance(model, MtpHead):
            width = model.get_output_embeddings().weight.shape[1]
            self.signature = with_hidden_states(self.signature, width, as_input=isinstance(model, MtpHead))
        self.cache_ports = self.signature.state[len(self.sampler.signature.state) :]

    def logits(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The first half of `forward`: `logits` and the new caches."""
        caches = [inputs[port.name] for port in self.cache_ports]
        extra = {name: inputs[name] for name in ("previous_hidden",) if name in inputs}
        logits, step = self.decoder(
            inputs["input_ids"], inputs["start_position"], sampled_positions(inputs), caches, **extra
        )
        outputs = {str(port.output): cache for port, cache in zip(self.cache_ports, step.caches, strict=True)}
        if self.signature.has_hidden_states:
            outputs["hidden_states"] = step.hidden[0].float()
        return {"logits": logits} | outputs

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = self.logits(inputs)
        return self.sampler({**inputs, "logits": outputs["logits"]}) | outputs

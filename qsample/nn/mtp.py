"""A checkpoint's multi-token-prediction head, in the shape of a one-layer language model."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


class MtpHead(nn.Module):
    """Wraps transformers' `MtpModel`, whose first layer serves for every draft."""

    def __init__(self, mtp: Any) -> None:
        super().__init__()
        mtp.layers = mtp.layers[:1]
        mtp.config.num_hidden_layers = 1
        self.mtp, self.config, self.dtype = mtp, mtp.config, mtp.shared_head.weight.dtype
        self.set_attn_implementation = mtp.set_attn_implementation
        self.set_experts_implementation = mtp.set_experts_implementation

    @property
    def device(self) -> torch.device:
        return self.mtp.shared_head.weight.device

    def get_input_embeddings(self) -> nn.Module:
        return self.mtp.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.mtp.shared_head

    def get_decoder(self) -> nn.Module:
        return self.mtp

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, previous_hidden: Tensor | None = None, **rest: Any
    ) -> SimpleNamespace:
        """Compute logits from `previous_hidden` [B, S, H], the states that predicted `input_ids` (by default zeros)."""
        embedded = self.mtp.embed_tokens(input_ids)
        hidden = torch.zeros_like(embedded) if previous_hidden is None else previous_hidden.to(embedded.dtype)
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        hidden = self.mtp.forward_layer(0, hidden, position_ids, None, inputs_embeds=embedded, **rest)
        return SimpleNamespace(logits=self.mtp._project_to_logits(hidden))

"""A mixture of experts with static shapes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from qsample.errors import QsampleError

NAME = "qsample"


def every_expert(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """transformers' experts interface. Each expert sees every token, and counts for those that chose it.

    That does more arithmetic than routing would, but it reads each weight once a step and copies none.
    """
    if module.is_transposed or module.has_bias or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        raise QsampleError(f"{type(module).__name__} lays out its experts in a way that qsample does not support")
    total = torch.zeros_like(hidden)
    for expert in range(module.down_proj.shape[0]):
        output = linear(module._apply_gate(linear(hidden, module.gate_up_proj[expert])), module.down_proj[expert])
        share = (weights * (chosen == expert)).sum(-1, keepdim=True)
        total = total + torch.where(share != 0, output * share, 0).to(hidden.dtype)  # an unchosen one may overflow
    return total


def use_every_expert(model: Any) -> None:
    from transformers.integrations.moe import ExpertsInterface

    if any(hasattr(module, "_apply_gate") for module in model.modules()):
        ExpertsInterface.register(NAME, every_expert)
        model.set_experts_implementation(NAME)

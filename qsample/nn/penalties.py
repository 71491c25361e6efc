"""Masks, biases and penalties: everything that changes a logit before the temperature does."""

from typing import NamedTuple

import torch
from torch import Tensor

from qsample.nn.filters import INF
from qsample.nn.history import History

FLOAT_MAX = torch.finfo(torch.float32).max


class Penalties(NamedTuple):
    """The penalties, biases and masks of each slot. Each field broadcasts against [B, T, N]."""

    repetition: Tensor  # [B, 1, 1]
    presence: Tensor
    frequency: Tensor
    bias_ids: Tensor  # [B, 1, biases + stops], padded with -1
    bias_values: Tensor  # [B, T, biases + stops]: a stop token before min_tokens is a bias of -inf
    mask_index: Tensor  # [B, T, 1]
    drafts: Tensor | None  # [B, T, drafts]: output tokens before this position that the history lacks, else -1


def penalise(logits: Tensor, seen: History, by: Penalties) -> Tensor:
    """Apply the three penalties, by arithmetic: `Where` over a vocabulary is eight times slower on ONNX Runtime."""
    repeated = seen.repetition.float()
    factor = repeated * by.repetition + (1 - repeated)
    logits = logits.clamp(min=0) / factor + logits.clamp(max=0) * factor
    return logits - seen.presence.float() * by.presence - seen.frequency.float() * by.frequency


def bias_of(ids: Tensor, by: Penalties) -> Tensor:
    """The total bias of each of `ids` [B, T, N]."""
    biased = ids.int()[..., None] == by.bias_ids[:, :, None, :]
    return torch.where(biased, by.bias_values[:, :, None, :], 0.0).sum(-1)


def with_drafts(seen: History, ids: Tensor, by: Penalties) -> History:
    """The history `seen` of `ids`, as it will be if the drafts before each position are accepted."""
    if by.drafts is None:
        return seen
    drafted = (ids.int()[..., None] == by.drafts[:, :, None, :]).float().sum(-1)
    return History(seen.repetition | (drafted > 0), seen.presence | (drafted > 0), seen.frequency + drafted.int())


def bias_and_mask(ids: Tensor, masks: Tensor, by: Penalties) -> tuple[Tensor, Tensor]:
    """What to add to the logits of a shortlist, and the most that is added to any logit."""
    allowed = masks[by.mask_index.clamp(min=0).long(), ids] | (by.mask_index < 0)
    bias = torch.where(allowed, bias_of(ids, by), -INF)
    return bias, by.bias_values.clamp(min=0).sum(-1, keepdim=True)


def adjust_all(logits: Tensor, seen: History, by: Penalties) -> Tensor:
    """Bias and penalise whole rows [R, 1, V]. The few ids with a bias or a draft are redone and written back."""
    ids = by.bias_ids if by.drafts is None else torch.cat([by.bias_ids, by.drafts], -1)
    ids = ids.clamp(0, logits.shape[-1] - 1).long()
    of_few = with_drafts(History(*(buffer.gather(-1, ids) for buffer in seen)), ids, by)
    few = penalise(logits.gather(-1, ids) + bias_of(ids, by), of_few, by)
    return penalise(logits, seen, by).scatter(-1, ids, few)


def forbid(logits: Tensor, allowed: Tensor) -> Tensor:
    """Push whole rows' logits past `filters.MASKED` where not `allowed`: cheaper than `Where`, and exact elsewhere.

    The step is finite because OpenVINO multiplies the bracket out, which would give inf - inf.
    """
    return logits + (allowed.float() - 1) * FLOAT_MAX


def ceiling(logit: Tensor, generated: Tensor, by: Penalties) -> Tensor:
    """The most that any token with a biased logit up to `logit` [B, T, 1] can reach after `generated` output tokens."""
    reward = by.repetition.clamp(max=1)
    logit = torch.maximum(logit / reward, logit * reward)
    return logit - by.presence.clamp(max=0) - generated.float() * by.frequency.clamp(max=0)


def is_active(by: Penalties) -> Tensor:
    """Whether any logit can change, as [B, T, 1]."""
    biased = (by.bias_values != 0).float().sum(-1, keepdim=True) > 0
    return biased | (by.repetition != 1) | (by.presence != 0) | (by.frequency != 0) | (by.mask_index >= 0)

"""The retained penalty state: which tokens each slot has seen."""

from typing import NamedTuple

import torch
from torch import Tensor


class History(NamedTuple):
    repetition: Tensor  # [B, V] bool
    presence: Tensor  # [B, V] bool
    frequency: Tensor  # [B, V] int32

    def at(self, ids: Tensor) -> "History":
        """The entries for `ids` [B, T, N], in that shape."""
        flat = ids.flatten(1)
        return History(*(buffer.gather(1, flat).view_as(ids) for buffer in self))


def record(history: History, ids: Tensor, is_real: Tensor, is_output: Tensor, reset: Tensor | None = None) -> History:
    """Add `ids` [B, S] to the history where `is_real`, after clearing the rows that `reset` [B, 1] names.

    Each buffer is written by one scatter, which a runtime can do in place. TensorRT has no scatter reduction, so every
    copy of an id, padding included, writes that id's final value.
    """
    clamped = ids.clamp(0, history.frequency.shape[1] - 1)
    index = clamped.long()
    same = (clamped[:, :, None] == ids[:, None, :]).float()  # [B, S, S]
    occurrences = (same * is_real[:, None, :].float()).sum(-1)
    as_output = (same * (is_real & is_output)[:, None, :].float()).sum(-1).int()

    seen, count = history.repetition.gather(1, index), history.frequency.gather(1, index)
    if reset is not None:
        keep = ~reset
        seen, count = seen & keep, count * keep.int()
        history = History(history.repetition & keep, history.presence & keep, history.frequency * keep.int())
    count = count + as_output
    updates = (seen | (occurrences > 0), count > 0, count)
    return History(*(torch.scatter(buffer, 1, index, new) for buffer, new in zip(history, updates, strict=True)))

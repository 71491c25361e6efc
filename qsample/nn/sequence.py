"""The retained tokens of each slot, in their order. They lie in a ring: position p is at p modulo its length."""

from typing import NamedTuple

import torch
from torch import Tensor

from qsample.nn.primitives import columns


class Past(NamedTuple):
    """The tokens before each position that is sampled."""

    ring: Tensor  # [B, W]
    end: Tensor  # [B, 1, 1]: the position after the latest token in the ring
    position: Tensor  # [B, T, 1]
    drafts: Tensor | None  # [B, T, drafts]: the tokens from `end` on

    @property
    def length(self) -> int:
        return self.ring.shape[-1]

    def at(self, back: Tensor) -> Tensor:
        """The tokens [B, T, N] that have `back` [N] others after them, which is under W. -1 before the start."""
        position = self.position - 1 - back
        place = (self.position % self.length + (self.length - 1 - back)) % self.length
        tokens = self.ring.gather(1, place.flatten(1).long()).view_as(place)
        if self.drafts is not None:
            drafted = self.drafts.gather(-1, (position - self.end).clamp(min=0).long())
            tokens = torch.where(position >= self.end, drafted, tokens)
        return torch.where(position >= 0, tokens, -1)


def remember(ring: Tensor, ids: Tensor, start: Tensor, count: Tensor) -> Tensor:
    """Write the first `count` [B, 1] of `ids` [B, S] to `ring` [B, W], from the position `start` [B, 1] on.

    Each place looks its token up, since TensorRT cannot scatter more ids than the ring has places.
    """
    length = ring.shape[-1]
    back = ((start + count) % length + (length - 1 - columns(ring))) % length  # the tokens after the place's own
    column = count - 1 - back
    return torch.where(column >= 0, ids.gather(1, column.clamp(min=0).long()), ring)

"""Bounds on the Gumbel value of `noise.random_bits`, which are looked up: float16 cannot hold 24 bits.

A token wins by the upper tail, so the table is finest there. It is indexed by the distance from the largest value of
the bits, in three ranges of 4,096 entries: the distance itself, a 64th of it, and a 4,096th.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qsample.nn import noise

ENTRIES = 1 << 12
STRIDES = (1, 1 << 6, 1 << 12)
LARGEST = (1 << 24) - 1
MARGIN = 2**-9  # allows for the rounding of an entry, and of its sum with a logit


class Bounds(NamedTuple):
    low: Tensor
    high: Tensor


def gumbel(bits: Tensor) -> Bounds:
    distance = LARGEST - bits
    index = distance
    for number, stride in enumerate(STRIDES[1:], 1):
        in_finer_range = distance < ENTRIES * STRIDES[number - 1]
        index = torch.where(in_finer_range, index, noise.divide(distance, stride) + number * ENTRIES)
    return Bounds(*(table[index] for table in _tables()))


@cache
def _tables() -> Bounds:
    nearest = torch.cat([torch.arange(ENTRIES, dtype=torch.int32) * stride for stride in STRIDES])
    farthest = nearest + torch.tensor(STRIDES).repeat_interleave(ENTRIES) - 1
    low, high = (-noise.exponential(LARGEST - distance).log() for distance in (farthest, nearest))
    return Bounds(low - (low.abs() + 1) * MARGIN, high + (high.abs() + 1) * MARGIN)

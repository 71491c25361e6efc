"""The ways in which checkpoints pack small numbers into words."""

import torch
from torch import Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of each row of `words`, lowest bits first. A field may run from one word into the next."""
    data = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    starts = torch.arange(data.shape[-1] * 8 // bits) * bits
    low, high = (data[..., place // 8].int() for place in (starts, starts + bits - 1))
    return ((low | high << 8) >> (starts % 8).int() & (1 << bits) - 1).to(torch.uint8)


def signed(fields: Tensor, bits: int) -> Tensor:
    """Unsigned fields less their midpoint."""
    return (fields - (1 << bits - 1)).view(torch.int8)


def unpack_fp4(pairs: Tensor) -> Tensor:
    """E2M1 numbers, two to a byte."""
    magnitudes = torch.tensor(_E2M1)
    return torch.cat([magnitudes, -magnitudes])[unpack(pairs, 4).int()]


def as_scales(stored: Tensor) -> Tensor:
    """Scales in a type that torch computes in. Those stored as unsigned bytes are exponents, in E8M0."""
    if stored.dtype == torch.uint8:
        return torch.exp2(stored.float() - 127)
    if not stored.is_floating_point():
        raise ValueError(f"its scales are stored as {stored.dtype}")
    return stored.float() if stored.element_size() == 1 else stored

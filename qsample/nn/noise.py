"""Counter-based noise: a pure function of (seed, position, id), in integer operations that every runtime agrees on.

Seed and position become six 12-bit keys by tabulation hashing. The keys drive a six-round Feistel network over the
24-bit id, whose round function is a constant table. No value reaches 2^24, above which OpenVINO's integers are inexact,
and there is no bitwise operator, which TensorRT lacks.
"""

import torch
from torch import Tensor

from qsample.kernels import noise_tables
from qsample.kernels.noise_tables import KEY_BYTES, LIMB, ROUNDS


def key_table() -> Tensor:
    return torch.from_numpy(noise_tables.key_table().astype("int32"))


def round_table() -> Tensor:
    # Tiled, so that the rounds can let their sums grow and never reduce them modulo LIMB.
    return torch.from_numpy(noise_tables.round_table().astype("int32")).repeat(ROUNDS // 2 + 2)


def round_keys(table: Tensor, seed: Tensor, position: Tensor) -> Tensor:
    """The round keys [B, T, ROUNDS], from seed bytes [B, 8] and positions [B, T]."""
    offsets = torch.arange(KEY_BYTES, device=seed.device) * 256
    place_values = (256 ** torch.arange(3, device=seed.device)).int()
    position_bytes = divide(position[..., None], place_values) % 256
    of_seed = table[seed + offsets[:8]].sum(1, keepdim=True, dtype=torch.int32)
    of_position = table[position_bytes + offsets[8:]].sum(2, dtype=torch.int32)
    return (of_seed + of_position) % LIMB


def random_bits(table: Tensor, keys: Tensor, ids: Tensor) -> Tensor:
    """A 24-bit integer for each of `ids` [..., N], under `keys` [..., ROUNDS]."""
    # The lookups are flat, because ONNX Runtime's GatherElements is several times faster than its Gather at this.
    left, right = divide(ids, LIMB), ids % LIMB
    for key in keys.split(1, -1):
        index = right + key
        left, right = right, left + table.gather(0, index.flatten()).view_as(index)
    return (right % LIMB) * LIMB + left % LIMB


def uniform(bits: Tensor) -> Tensor:
    """From 2^-24 to 1 - 2^-24."""
    return (bits.float() + 1) * ((1 - 2**-24) / 2**24)


def exponential(bits: Tensor) -> Tensor:
    """Exp(1) noise E. `argmax(weight / E)` is Gumbel-max, as -log E is Gumbel noise. A zero weight never wins."""
    return (-uniform(bits).log()).clamp(min=2**-25)  # a fast GPU logarithm may round to zero near 1


def divide(a: Tensor, b: Tensor | int) -> Tensor:
    return torch.div(a, b, rounding_mode="trunc")

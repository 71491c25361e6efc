"""An orthogonal mixing of neighbouring features. Applied to a product's input and to its weights, it cancels out.

A few features are many times larger than the rest. Mixed, they no longer decide a whole row's rounding step.
"""

import torch
from torch import Tensor


def mixer(width: int) -> Tensor:
    """The Hadamard matrix for rows of `width`, which 32 divides. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < (32 if width % 64 else 64):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / len(matrix) ** 0.5


def rotate(rows: Tensor) -> Tensor:
    matrix = mixer(rows.shape[-1])
    return (rows.float().unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)

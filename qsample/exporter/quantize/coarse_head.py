"""Round a head to 4 bits, for `--coarse-head`.

A few features of the hidden state are many times larger than the rest, and would decide how coarsely their whole block
is rounded. So neighbouring features are mixed, in the hidden state and in the weights alike, which cancels out.
"""

import torch
from torch import Tensor

from qsample.exporter.quantize.rounding import Inputs, Quantized, to_nearest, with_compensation

BITS = 4
HEAD_ROWS = 1 << 14  # rows that are rounded at once, which bounds the memory taken


def mixer(width: int) -> Tensor:
    """The Hadamard matrix for rows of `width`, which 32 divides. It is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < (32 if width % 64 else 64):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / len(matrix) ** 0.5


def round_coarsely(head: Tensor, block: int, hidden: Tensor | None) -> Quantized:
    """Mix and round `head`, fitting it to the `hidden` states of a calibration text if there are any."""
    matrix = mixer(head.shape[1])

    def mix(rows: Tensor) -> Tensor:
        return (rows.float().unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)

    inputs, mixed = None if hidden is None else Inputs.of(mix(hidden)), map(mix, head.split(HEAD_ROWS))
    parts = [
        with_compensation(each, BITS, block, inputs) if inputs else to_nearest(each, BITS, block) for each in mixed
    ]
    return Quantized(torch.cat([part.values for part in parts]), torch.cat([part.scales for part in parts]), BITS)

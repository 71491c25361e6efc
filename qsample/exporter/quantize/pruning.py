"""Zero two of every four neighbours in each row of a matrix [out, in], in place: the pattern of sparse tensor cores."""

import torch
from torch import Tensor

from qsample.exporter.quantize.rounding import ROWS_BUDGET, Inputs, compensated

GROUP, DROPPED = 4, 2


def _kept(scores: Tensor, axis: int) -> Tensor:
    """True for the highest scores along an axis of GROUP."""
    lowest = scores.topk(DROPPED, axis, largest=False).indices
    return torch.ones_like(scores, dtype=torch.bool).scatter_(axis, lowest, False)


def by_magnitude(weight: Tensor) -> None:
    for rows in weight.split(max(1, ROWS_BUDGET // weight.shape[1])):
        rows.masked_fill_(~_kept(rows.float().abs().unflatten(1, (-1, GROUP)), 2).flatten(1), 0)


def by_error(weight: Tensor, inputs: Inputs) -> None:
    """Prune what the output misses least, and compensate in the later columns (SparseGPT, Frantar et al., 2023).

    `inputs` must be in their own order, so that a group's columns come together.
    """
    columns, ease = weight.T.float().clone(memory_format=torch.contiguous_format), inputs.factor.diagonal()
    kept = torch.empty(0)

    def settle(i: int) -> Tensor:
        nonlocal kept
        if i % GROUP == 0:
            kept = _kept((columns[i : i + GROUP] / ease[i : i + GROUP, None]).abs(), 0)
        weight[:, i] = column = torch.where(kept[i % GROUP], columns[i], 0)
        return column

    compensated(columns, inputs.factor, settle)

"""Find the exact top K of a row of logits, at the cost of about one read of the row."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qsample.nn.primitives import take_blocks

BLOCK = 64


def blocks(row: Tensor, width: int, fill: float) -> Tensor:
    """Reshape [B, T, V] as [B, T, blocks, width], padding the last block with `fill`."""
    if spare := -row.shape[-1] % width:
        row = pad(row, (0, spare), value=fill)
    return row.unflatten(-1, (row.shape[-1] // width, width))


def total(row: Tensor) -> Tensor:
    """Each row's sum, a block at a time. In one long float32 sum, the same rounding could repeat for every token."""
    return blocks(row, 4 * BLOCK, 0.0).sum(-1).sum(-1, keepdim=True)


def has_nan(logits: Tensor) -> Tensor:
    """Whether each row holds NaN, [B, T, 1]. A sum cannot skip one, and summing by blocks lets threads share a row."""
    sums = logits if logits.shape[-1] % BLOCK else blocks(logits, BLOCK, 0).sum(-1)
    return sums.sum(-1, keepdim=True).isnan()


def top(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of `logits` [B, T, V], best first, and their ids. They lie in the k blocks with the best maxima.

    The ids of -inf entries may repeat. Runtimes order ties differently, so callers must not depend on that order.
    """
    vocab = logits.shape[-1]
    if vocab <= 2 * k * BLOCK:
        return logits.topk(k)
    table = blocks(logits, BLOCK, float("-inf"))
    maxima, best = table.amax(-1).topk(k, sorted=False)
    # k values reach the least of these maxima. Levelling all that lie below it spares TopK most of its heap's work.
    least = maxima.amin(-1, keepdim=True)
    floor = torch.minimum(least * (1 - 2**-20), least * (1 + 2**-20)) - 1e-30
    values, places = torch.maximum(take_blocks(table, best).flatten(-2), floor).topk(k)
    ids = best.gather(-1, torch.div(places, BLOCK, rounding_mode="trunc")) * BLOCK + places % BLOCK
    return values, ids.clamp(max=vocab - 1) if vocab % BLOCK else ids

"""Filters over whole rows [R, 1, V], each of which keeps a band of the logits and sets the rest to -inf.

`typical_p` and XTC follow top-k, top-p and min-p, and need all that those keep. So here those are applied in full,
where the dense path only tests the token that it has drawn.
"""

import torch
from torch import Tensor

from qsample.nn.filters import INF, MASKED, Filters, weigh
from qsample.nn.primitives import Tensors, while_any
from qsample.nn.shortlist import total

FAR = 1e30  # no weight is left this far below the peak


def keep_near_peak(logits: Tensor, sigmas: Tensor) -> Tensor:
    """`top_n_sigma`, by the standard deviation of the logits that are not forbidden."""
    is_allowed = logits > MASKED
    count = total(is_allowed.float())
    mean = total(torch.where(is_allowed, logits, 0.0)) / count
    deviations = torch.where(is_allowed, logits - mean, 0.0)
    floor = _peak(logits) - sigmas * (total(deviations * deviations) / count).sqrt()
    return torch.where((sigmas > 0) & (logits < floor), -INF, logits)


def keep_likely(logits: Tensor, by: Filters, is_on: Tensor) -> Tensor:
    """Top-p and then min-p."""
    weights = _weights(logits, by)
    is_kept = (-logits <= _edge(-logits, logits, weights, by.top_p, is_on & (by.top_p < 1))) & (weights >= by.min_p)
    return torch.where(is_on & ~is_kept, -INF, logits)


def keep_typical(logits: Tensor, by: Filters, typical_p: Tensor, is_on: Tensor) -> Tensor:
    """Keep the tokens whose surprisal is nearest to the entropy. Both lack the same constant here."""
    weights = _weights(logits, by)
    surprisal = ((_peak(logits) - logits) / by.temperature).clamp(max=FAR)
    distance = (surprisal - total(weights * surprisal) / total(weights)).abs()
    return torch.where(is_on & (distance > _edge(distance, logits, weights, typical_p, is_on)), -INF, logits)


def drop_top_choices(logits: Tensor, threshold: Tensor, is_on: Tensor) -> Tensor:
    """XTC: of the tokens whose probability at temperature 1 reaches `threshold`, leave only the least likely."""
    peak, is_allowed = _peak(logits), logits > MASKED
    weights = torch.where(is_allowed, (logits - peak).exp(), 0.0)
    least = torch.where(is_allowed & (weights >= threshold * total(weights)), logits, peak).amin(-1, keepdim=True)
    return torch.where(is_on & (logits > least), -INF, logits)


def _peak(logits: Tensor) -> Tensor:
    return logits.amax(-1, keepdim=True)


def _weights(logits: Tensor, by: Filters) -> Tensor:
    return torch.where(logits > MASKED, weigh(logits, _peak(logits), by), 0.0)


def _edge(keys: Tensor, logits: Tensor, weights: Tensor, share: Tensor, is_wanted: Tensor) -> Tensor:
    """The least of the keys up to which lies `share` of the weight, or the largest in a row that is not wanted.

    It is a bisection whose bounds are always keys, so it ends after about log V rounds, on a key itself.
    """
    limit = share * total(weights)

    def halve(_: Tensor, low: Tensor, high: Tensor) -> Tensors:
        middle = low * 0.5 + high * 0.5
        is_inside = keys <= torch.where((middle > low) & (middle < high), middle, low)
        is_enough = total(weights * is_inside.float()) >= limit
        below = torch.where(is_inside, keys, low).amax(-1, keepdim=True)
        above = torch.where(is_inside, high, keys).amin(-1, keepdim=True)
        low, high = torch.where(is_enough, low, above), torch.where(is_enough, below, high)
        return low < high, low, high

    is_allowed = logits > MASKED
    high = torch.where(is_allowed, keys, MASKED).amax(-1, keepdim=True)
    low = torch.where(is_wanted, torch.where(is_allowed, keys, high).amin(-1, keepdim=True), high)
    return while_any(low < high, (low, high), halve)[1]

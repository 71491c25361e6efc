"""The full distribution that a token was drawn from, for `--return-probs`."""

import torch
from torch import Tensor

from qsample.nn.dense import Problem, keep_top_k, processed, rows_at
from qsample.nn.filters import Cut, weigh
from qsample.nn.primitives import Tensors, while_any
from qsample.nn.shortlist import total

HALVINGS = 40  # bisections of the log-weights from -104 (float32's least) to 0, which is finer than float32


def distribution(problem: Problem, cut: Cut) -> Tensor:
    """The probabilities [B, T, V]. A row that the shortlist decided uses the shortlist's own threshold."""
    rows = rows_at(problem)
    (logits, filters), cut = processed(problem, rows), rows.of(cut)
    in_top_k = keep_top_k(logits, filters, problem.max_top_k)
    peak = logits.amax(-1, keepdim=True)
    weights = weigh(in_top_k, peak, filters)
    scaled = (logits - peak) / filters.temperature
    by_rule = (scaled > _nucleus_floor(scaled, weights, filters.top_p)) & (weights >= filters.min_p)
    weights = torch.where(cut.certain, weigh(logits, peak, filters) * (logits >= cut.lowest), weights * by_rule)
    weights = torch.where(filters.greedy, (in_top_k >= peak).float(), weights)
    return (weights / total(weights)).view_as(problem.logits)


def _nucleus_floor(scaled: Tensor, weights: Tensor, top_p: Tensor) -> Tensor:
    """Find by bisection the largest log-weight with at least `top_p` of the mass strictly above it."""

    def halve(_: Tensor, step: Tensor, low: Tensor, high: Tensor) -> Tensors:
        middle = (low + high) / 2
        outside = (weights * (scaled > middle)).sum(-1, keepdim=True) >= limit
        return step + 1 < HALVINGS, step + 1, torch.where(outside, middle, low), torch.where(outside, high, middle)

    limit = top_p * weights.sum(-1, keepdim=True)
    start = (torch.zeros_like(limit), torch.full_like(limit, -104), torch.zeros_like(limit))
    return while_any(top_p < 1, start, halve)[1]

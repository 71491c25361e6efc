"""Temperature, top-k, top-p and min-p over a shortlist. Each is a threshold on values, so ties stay or go together."""

from typing import NamedTuple

import torch
from torch import Tensor

INF = float("inf")
MASKED = -3e38  # at or below this a token is out: OpenVINO's maximum of a row of -inf is -FLT_MAX
OFF = 1 << 23  # a top_k that no vocabulary reaches


class Filters(NamedTuple):
    """The temperature and the filters of each slot. Each field is [B, 1, 1]."""

    greedy: Tensor
    temperature: Tensor  # a normal float32, so that flushing denormals cannot make 0 / 0
    top_k: Tensor  # 1 when greedy, OFF when off
    top_p: Tensor  # 2 when off, so that rounding cannot cut the tail
    min_p: Tensor


def normalise(temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, vocab: int, max_top_k: int) -> Filters:
    greedy = (temperature <= 0) | (top_k == 1) | (top_p <= 0)
    top_k = torch.where((top_k > 0) & (top_k < vocab), top_k.clamp(max=max_top_k), OFF)
    top_p = torch.where((top_p < 1) & ~greedy, top_p, 2.0)
    return Filters(greedy, temperature.clamp(min=1.2e-38), torch.where(greedy, 1, top_k), top_p, min_p)


def weigh(logits: Tensor, peak: Tensor, by: Filters) -> Tensor:
    """The unnormalised probabilities after temperature, which are 1 at the peak."""
    return ((logits - peak) / by.temperature).exp()


def kth_largest(ranked: Tensor, by: Filters) -> Tensor:
    """The top-k threshold from values in descending order, or -inf where k is beyond them."""
    size = ranked.shape[-1]
    place = (by.top_k.clamp(max=size) - 1).long().expand_as(ranked[..., :1])
    return torch.where(by.top_k <= size, ranked.gather(-1, place), -INF)


class Cut(NamedTuple):
    """Where the filters cut a shortlist. Each field is [B, T, 1]."""

    peak: Tensor
    lowest: Tensor  # the smallest logit that the filters keep
    certain: Tensor  # no token outside the shortlist could have changed either


def cut(logits: Tensor, outside: Tensor, by: Filters) -> Cut:
    """Filter a shortlist [B, T, K], when no other token exceeds `outside`."""
    ranked = logits.topk(logits.shape[-1]).values
    peak = ranked[..., :1]
    kth = kth_largest(ranked, by)
    in_top_k = ranked >= kth
    weights = weigh(ranked, peak, by) * in_top_k.float()
    mass = weights.cumsum(-1)
    # The first of tied tokens has just the strictly larger ones before it, and the threshold then keeps them all.
    in_nucleus = mass - weights < by.top_p * mass[..., -1:]
    kept = in_top_k & in_nucleus & (weights >= by.min_p)
    lowest = torch.where(kept, ranked, peak).amin(-1, keepdim=True)
    # Top-p needs the whole row's mass, so min-p can decide a row only when top-p is off.
    below_min_p = (by.top_p > 1) & (weigh(outside, peak, by) < by.min_p)
    return Cut(peak, lowest, (kth > outside) | below_min_p | (outside <= MASKED))


def race(weights: Tensor, ids: Tensor, noise: Tensor, by: Filters) -> Tensor:
    """Gumbel-max over a shortlist. Greedy rows get no noise, so the lowest id takes their tie."""
    score = weights / torch.where(by.greedy, 1.0, noise)
    return torch.where(score >= score.amax(-1, keepdim=True), ids, OFF).amin(-1, keepdim=True)

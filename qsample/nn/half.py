"""The step's sampler for a device that computes float32 as float16, as NPUs do.

Rounding must not change a token. So each adjusted logit and each noise value is carried as a pair of bounds, and a row
is drawn here only if every value between them gives the same token. The other rows are PENDING, as are those with a
logit or a parameter that is too large, and the dense graph samples them in float32.

Qualcomm's NPU has no infinity: it saturates, and a comparison with a saturated value is false either way. So nothing
here is infinite, and every test is written so that false means PENDING.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qsample.limits import TOP_LOGPROBS
from qsample.nn import dense, half_noise, noise, penalties
from qsample.nn.filters import Filters
from qsample.nn.half_noise import Bounds
from qsample.nn.history import History
from qsample.nn.primitives import Tensors, columns
from qsample.nn.sampler import SHORTLIST
from qsample.nn.sequence import Past
from qsample.nn.shortlist import BLOCK, blocks
from qsample.nn.split import StepSampler
from qsample.signature import Status

LIMIT = 512.0  # the largest size of a logit, and of what biases or penalties add to one
FORBIDDEN = -16 * LIMIT  # the bias that stands for -inf
FAR = -256.0  # a token this far below the peak cannot win
COLDEST, HOTTEST = 1 / 64, 8.0  # between these, FAR / temperature fits and outweighs any noise
MAX_REPETITION = 4.0  # the largest repetition penalty, whose reciprocal is the smallest
MAX_COUNT = 1 << 15
ONE_STEP = 2**-10  # twice the relative error of one rounding
FEW_STEPS = 2**-8  # the relative error of eight roundings
TINY = 2**-20  # more than a subnormal weight's error


class _Shortlist(NamedTuple):
    """Adjusted logits less their peak, and no lower than FAR."""

    logits: Bounds  # [B, T, K]
    outside: Tensor  # [B, T, 1]: the most that any other token reaches
    fits: Tensor  # [B, T, 1]: nothing overflowed


class _Cut(NamedTuple):
    """Bounds on where the filters cut a shortlist. Each field is [B, T, 1]."""

    kept_above: Tensor
    dropped_below: Tensor
    certain: Tensor  # as in `filters.Cut`


class HalfSampler(StepSampler):
    """The step's sampler in float16 arithmetic. It takes static shapes only."""

    stop_bias = FORBIDDEN

    @property
    def has_dense_path(self) -> bool:
        return True

    def _process(self, inputs: Mapping[str, Tensor], raw: Tensor, past: Past | None) -> Tensor:
        return raw

    def _sample(
        self, problem: dense.Problem, raw: Tensor, active: Tensor, generated: Tensor, wanted: Tensor, lanes: int
    ) -> dict[str, Tensor]:
        best_raw, ids = _top(problem.logits, min(SHORTLIST, self.num_valid))
        shortlist = _adjust(problem, best_raw, ids, generated)
        temperature = problem.filters.temperature
        is_mild = problem.filters.greedy | ((temperature >= COLDEST) & (temperature <= HOTTEST))
        by = problem.filters._replace(temperature=torch.where(is_mild & ~problem.filters.greedy, temperature, 1.0))

        cut = _cut(shortlist, by)
        gumbel = half_noise.gumbel(noise.random_bits(problem.round_table, problem.keys, ids))
        place, is_clear = _race(shortlist.logits, gumbel, cut, by)
        drawn = active & is_clear & is_mild & shortlist.fits & _everywhere(raw.abs() < LIMIT)
        if self.num_valid > SHORTLIST:
            drawn = drawn & cut.certain
        if self.processing:  # processors need float32, so the dense graph draws every token
            drawn = drawn & ~active

        status = torch.where(drawn, Status.OK.value, torch.where(active, Status.PENDING.value, Status.IDLE.value))
        logprobs = torch.where(wanted & drawn, _logprobs(raw, best_raw), 0.0)
        top_ids, top_logprobs = ids[..., :TOP_LOGPROBS], logprobs[..., :TOP_LOGPROBS]
        if (spare := TOP_LOGPROBS - self.num_valid) > 0:
            blank = torch.zeros_like(place, dtype=torch.int32) + torch.zeros(spare, dtype=torch.int32)
            top_ids = torch.cat([top_ids, blank - 1], -1)
            top_logprobs = torch.cat([top_logprobs, torch.where(wanted & drawn, blank.float() + FORBIDDEN, 0.0)], -1)
        return {
            "tokens": torch.where(drawn, ids.gather(-1, place), -1)[..., 0],
            "status": status[..., 0].int(),
            "token_logprobs": logprobs.gather(-1, place)[..., 0],
            "top_ids": top_ids,
            "top_logprobs": top_logprobs,
        }


def _everywhere(flags: Tensor) -> Tensor:
    return flags.float().amin(-1, keepdim=True) > 0


def _top(logits: Tensor, k: int) -> Tensors:
    """Like `shortlist.top`, with int32 ids. No TopK sees over 65,536 values, since Qualcomm's counts in 16 bits."""
    if logits.shape[-1] <= 2 * k * BLOCK:
        values, ids = logits.topk(k)
        return values, ids.int()
    table = blocks(logits, BLOCK, -LIMIT)  # [B, T, blocks, BLOCK]
    best = table.amax(-1).topk(k).indices.int()
    slots, positions, count, _ = table.shape
    first_blocks = torch.arange(slots * positions, dtype=torch.int32).view(slots, positions, 1) * count
    values, places = table.flatten(0, 2)[best + first_blocks].flatten(-2).topk(k)
    block, within = noise.divide(places.int(), BLOCK), places.int() % BLOCK
    return values, (best.gather(-1, block.long()) * BLOCK + within).clamp(max=logits.shape[-1] - 1)


def _adjust(problem: dense.Problem, raw: Tensor, ids: Tensor, generated: Tensor) -> _Shortlist:
    by = problem.penalties
    bias, lift = _bias(problem, ids)
    seen = penalties.with_drafts(problem.history.at(ids.long()), ids, by)
    seen = History(seen.repetition, seen.presence, seen.frequency.clamp(max=MAX_COUNT))
    logits = penalties.penalise(raw + bias, seen, by)
    peak = logits.amax(-1, keepdim=True)

    # Rounding goes by the size of the terms, which may cancel.
    stretch = torch.where(seen.repetition, torch.maximum(by.repetition, 1 / by.repetition), 1.0)
    taken = seen.presence.float() * by.presence.abs() + seen.frequency.float() * by.frequency.abs()
    size = (raw.abs() + bias.abs()) * stretch + taken
    error = size * torch.where(size > raw.abs(), FEW_STEPS, ONE_STEP) + (logits - peak).abs() * FEW_STEPS + TINY
    bounds = Bounds((logits - peak - error).clamp(min=FAR), (logits - peak + error).clamp(min=FAR))

    outputs = generated.clamp(0, MAX_COUNT)
    outside = penalties.ceiling(raw[..., -1:] + lift, outputs, by)
    outside_size = penalties.ceiling(raw[..., -1:].abs() + lift, outputs, by)
    outside = outside - peak + (outside_size + (outside - peak).abs()) * FEW_STEPS

    fits = (by.repetition >= 1 / MAX_REPETITION) & (by.repetition <= MAX_REPETITION)
    fits = fits & (by.presence.abs() < LIMIT) & (by.frequency.abs() < LIMIT) & _everywhere(taken < LIMIT)
    fits = fits & ((seen.frequency.amax(-1, keepdim=True) < MAX_COUNT) | (by.frequency == 0))
    fits = fits & ((generated < MAX_COUNT) | (by.frequency >= 0))
    fits = fits & (lift < LIMIT) & (outside_size < -FORBIDDEN) & (peak > -LIMIT)
    return _Shortlist(bounds, outside.clamp(min=FAR), fits)


def _bias(problem: dense.Problem, ids: Tensor) -> Tensors:
    """The shortlist's biases and the most that any logit gains, like `penalties.bias_and_mask` with no infinity."""
    by, masks = problem.penalties, problem.masks
    quarters = by.bias_values * 0.25  # a saturated value can be compared again
    values = torch.where(quarters > FORBIDDEN / 4, by.bias_values, FORBIDDEN)
    values = torch.where(quarters > LIMIT / 4, LIMIT, values)
    is_biased = ids[:, :, None, :] == by.bias_ids[..., None]  # [B, T, biases + stops, K]
    bias = (values[:, :, None, :] @ is_biased.float())[:, :, 0]
    allowed = masks.flatten()[by.mask_index.clamp(min=0) * masks.shape[-1] + ids] | (by.mask_index < 0)
    return torch.where(allowed & (bias > FORBIDDEN), bias, FORBIDDEN), values.clamp(min=0).sum(-1, keepdim=True)


def _cut(shortlist: _Shortlist, by: Filters) -> _Cut:
    """Filter a shortlist of bounds, like `filters.cut`. Lows and highs sorted apart still bound each rank's value."""
    count = shortlist.logits.low.shape[-1]
    low, high = (bound.topk(count).values for bound in shortlist.logits)
    rank = columns(low)
    kth = torch.where(rank == by.top_k - 1, low, FAR).amax(-1, keepdim=True)

    def most_weight(logits: Tensor) -> Tensor:
        return ((logits - low[..., :1]) / by.temperature).clamp(max=4).exp() * (1 + FEW_STEPS) + TINY

    least = ((low - high[..., :1]) / by.temperature).exp() * (1 - FEW_STEPS) - TINY
    least = least.clamp(min=0) * (rank < by.top_k).float()
    most = most_weight(high) * (high >= kth).float()
    is_narrow = (high[..., :1] - low[..., :1]) / by.temperature < 4  # so that the clamp above changed nothing

    # A rank is in the nucleus if the mass before it, over the mass from it on, is under p / (1 - p).
    earlier = torch.ones(count, count).triu(1)
    top_p = by.top_p.clamp(max=1)  # 0.9999 has been rounded to 1 by now, so 1 too gets a margin
    least_p, most_p = top_p - ONE_STEP, top_p + ONE_STEP
    is_inside = (most @ earlier) * (1 - least_p) < (least @ (1 - earlier)) * least_p
    is_outside = (least @ earlier) * (1 - most_p) > (most @ (1 - earlier)) * most_p
    kept = (rank == 0) | (is_inside & (least > by.min_p))
    dropped = (rank > 0) & (is_outside | (most < by.min_p))

    below_min_p = (by.top_p > 1) & (most_weight(shortlist.outside) < by.min_p)
    return _Cut(
        torch.where(is_narrow, torch.where(kept, FAR, high).amax(-1, keepdim=True), LIMIT),
        torch.maximum(kth, torch.where(dropped, LIMIT, low).amin(-1, keepdim=True)),
        (kth > shortlist.outside) | below_min_p,
    )


def _race(logits: Bounds, gumbel: Bounds, cut: _Cut, by: Filters) -> Tensors:
    """The winner's place in the shortlist, and whether it is sure to be kept and to have no rival."""
    may_win = logits.high >= cut.dropped_below
    low, high = (
        torch.where(may_win, bound / by.temperature + bound_noise, 2 * FAR / COLDEST)
        for bound, bound_noise in zip(logits, gumbel, strict=True)
    )
    place = low.argmax(-1, keepdim=True)
    contenders = (high >= low.amax(-1, keepdim=True)).float().sum(-1, keepdim=True)
    return place, (contenders < 1.5) & (logits.low.gather(-1, place) > cut.kept_above)


def _logprobs(raw: Tensor, best: Tensor) -> Tensor:
    """The shortlist's log-probabilities. The sum is scaled down where that of a flat row would overflow."""
    peak, scale = best[..., :1], math.ceil(raw.shape[-1] / MAX_COUNT)
    mass = ((raw - peak).exp() / scale).sum(-1, keepdim=True)  # not by blocks, which Qualcomm's simulator sums wrongly
    return best - peak - (mass.log() + math.log(scale))

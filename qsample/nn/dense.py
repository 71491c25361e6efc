"""The dense path: an exact draw over the whole vocabulary, for the rows that the shortlist cannot decide."""

from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qsample.nn import built_in, noise
from qsample.nn.filters import INF, MASKED, OFF, Filters, kth_largest, weigh
from qsample.nn.history import History
from qsample.nn.penalties import Penalties, adjust_all, forbid, is_active
from qsample.nn.primitives import Tensors, anywhere, branch, columns, take_blocks, while_any
from qsample.nn.shortlist import blocks, top

WIDTH = 256  # tokens in a block of the two-level draw
FIRST_NOISE_ID = 1 << 23  # past every token id, so this noise is independent of the shortlist's
Nest = TypeVar("Nest")


class Problem(NamedTuple):
    """Everything that a draw depends on."""

    logits: Tensor  # [B, T, V]
    history: History
    masks: Tensor  # [M, V]
    penalties: Penalties
    filters: Filters
    keys: Tensor  # [B, T, ROUNDS]
    round_table: Tensor
    max_top_k: int
    biased: Tensor  # whether any row has a bias, a mask or min_tokens
    built_in: built_in.BuiltIn | None


class Rows(NamedTuple):
    """A selection of the B x T positions that are being sampled."""

    flat: Tensor  # [R], counting through B x T
    slots: Tensor  # [R]

    def of(self, nest: Nest) -> Nest:
        """These rows of every [B, 1 or T, N] tensor in `nest`, as [R, 1, N], and of any that is [B, N]."""

        def take(x: Tensor | None) -> Tensor | None:
            if x is None:
                return None
            return x[self.slots] if x.shape[1] == 1 or len(x.shape) == 2 else x.flatten(0, 1)[self.flat][:, None]

        return pytree.tree_map(take, nest)


def rows_at(problem: Problem, index: Tensor | None = None) -> Rows:
    """The rows `index`, or all of them."""
    like = problem.penalties.mask_index[..., 0]  # [B, T]
    index = columns(like.flatten()).long() if index is None else index
    return Rows(
        index, index if like.shape[1] == 1 else columns(like[:, 0]).long()[:, None].expand_as(like).flatten()[index]
    )


def adjusted(problem: Problem, rows: Rows) -> Tensor:
    """The logits [R, 1, V] after masks, biases and penalties. The buffers may be wider than the logits."""
    logits, by = rows.of((problem.logits, problem.penalties))
    vocab = logits.shape[-1]
    seen = History(*(buffer[rows.slots][:, None, :vocab] for buffer in problem.history))
    allowed = problem.masks[by.mask_index[..., 0].clamp(min=0).long()][..., :vocab] | (by.mask_index < 0)
    if problem.built_in is None:
        return forbid(adjust_all(logits, seen, by), allowed)
    own = rows.of(problem.built_in)
    logits = adjust_all(logits, seen, built_in.outside_windows(by, own))
    return forbid(built_in.penalise_repeats(logits, by, own), allowed)


def processed(problem: Problem, rows: Rows) -> tuple[Tensor, Filters]:
    """The adjusted logits after any built-in processors, and the filters that those have left to apply."""
    logits, filters = adjusted(problem, rows), rows.of(problem.filters)
    if problem.built_in is None:
        return logits, filters
    coin = built_in.toss(problem.round_table, rows.of(problem.keys))
    top_k = partial(keep_top_k, max_top_k=problem.max_top_k)
    return built_in.narrow(logits, filters, rows.of(problem.built_in), coin, top_k)


def keep_top_k(logits: Tensor, by: Filters, max_top_k: int) -> Tensor:
    """Forbid the logits below the k-th largest. A greedy row keeps only its first maximum."""
    vocab = logits.shape[-1]
    kth = kth_largest(top(logits, min(max_top_k, vocab))[0], by)
    kept = (logits >= kth) & (~by.greedy | (columns(logits) == logits.argmax(-1, keepdim=True).int()))
    return forbid(logits, kept)


def sample(problem: Problem, pending: Tensor, tokens: Tensor, peak: Tensor, lanes: int) -> Tensors:
    """Replace `tokens` and `peak` [B, T, 1] where `pending`, taking up to `lanes` rows at a time.

    `peak` comes in as the shortlist's, which is the row's own where nothing is adjusted.
    The outer loop doubles as the `If` around the whole path: TensorRT cannot build a `Loop` inside an `If`.
    """

    def some_rows(pending: Tensor, tokens: Tensor, peak: Tensor) -> Tensors:
        rank = pending.float().cumsum(0) - 1
        in_lane = ((rank == columns(pending)[:lanes, None].float()) & pending).float()  # [R, B*T]
        # A spare lane repeats row 0, and its result is dropped.
        drawn, drawn_peak = _draw_rows(problem, rows_at(problem, in_lane.argmax(-1)), peak, lanes == 1)
        done = in_lane.sum(0) > 0
        lane = in_lane.argmax(0)
        return pending & ~done, torch.where(done, drawn[lane], tokens), torch.where(done, drawn_peak[lane], peak)

    new_tokens, new_peak = while_any(pending.flatten(), (tokens.flatten(), peak.flatten()), some_rows)
    return new_tokens.view_as(tokens), new_peak.view_as(tokens)


def _draw_rows(problem: Problem, rows: Rows, peaks: Tensor, lazy: bool) -> Tensors:
    filters, keys = rows.of((problem.filters, problem.keys))
    ready = None  # the built-in processors have loops, so they cannot wait for the branches below
    if problem.built_in is not None:
        ready, filters = processed(problem, rows)

    def with_peak(logits: Tensor) -> Tensors:
        return logits, logits.amax(-1, keepdim=True)

    def whole() -> Tensors:
        if ready is not None:
            return with_peak(ready)
        return branch(
            anywhere(rows.of(is_active(problem.penalties))),
            lambda: with_peak(adjusted(problem, rows)),
            lambda: (rows.of(problem.logits), peaks[rows.flat][:, None, None]),
        )

    def limited() -> Tensors:
        return with_peak(keep_top_k(adjusted(problem, rows) if ready is None else ready, filters, problem.max_top_k))

    def tempered() -> Tensors:
        return (weigh(logits, peak, filters),)

    logits, peak = branch(anywhere(filters.top_k < OFF), limited, whole)
    (weights,) = (
        branch(anywhere(filters.temperature != 1), tempered, lambda: ((logits - peak).exp(),)) if lazy else tempered()
    )
    weights = blocks(weights, WIDTH, 0.0)  # [R, 1, blocks, WIDTH]
    alive = (peak > MASKED) & (peak < INF)
    return _rejection_draw(logits, weights, alive, filters, keys, problem.round_table).flatten(), peak.flatten()


def _rejection_draw(logits: Tensor, weights: Tensor, alive: Tensor, by: Filters, keys: Tensor, table: Tensor) -> Tensor:
    """Draw a block by its mass, then a token in it. If top-p or min-p rejects it, draw again from the larger tokens.

    Those still include every token that is allowed, in the same proportions, so the accepted draw is exact. A rejection
    always removes a token and the peak is never rejected, so the loop ends: after about ln V rounds at worst.
    """
    count, vocab = weights.shape[2], logits.shape[-1]
    mass = weights.sum(-1)
    limit = by.top_p * mass.sum(-1, keepdim=True)
    values = blocks(logits, WIDTH, -INF)
    filtered = anywhere((by.top_p < 1) | (by.min_p > 0))

    def attempt(open_: Tensor, token: Tensor, floor: Tensor, mass: Tensor, ids: Tensor) -> Tensors:
        of_block, of_place = noise.exponential(noise.random_bits(table, keys, ids)).split([count, WIDTH], -1)
        block = (mass / of_block).argmax(-1, keepdim=True)
        block_values, block_weights = take_blocks(values, block)[:, :, 0], take_blocks(weights, block)[:, :, 0]
        place = (block_weights * (block_values > floor).float() / of_place).argmax(-1, keepdim=True)
        drawn = block_values.gather(-1, place)
        (larger,) = branch(
            filtered, lambda: ((weights * (values > drawn[..., None]).float()).sum(-1),), lambda: (mass * 0,)
        )
        above = larger.sum(-1, keepdim=True)
        rejected = (above > 0) & ((above >= limit) | (block_weights.gather(-1, place) < by.min_p))
        token = torch.where(open_, (block * WIDTH + place).int().clamp(max=vocab - 1), token)
        return open_ & rejected, token, drawn, larger, ids + (count + WIDTH)

    ids = FIRST_NOISE_ID + torch.arange(count + WIDTH, dtype=torch.int32, device=logits.device)
    start = (torch.zeros_like(alive, dtype=torch.int32), torch.full_like(limit, -INF), mass, ids)
    return while_any(alive, start, attempt)[0]

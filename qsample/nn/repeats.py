"""The built-in processors that read a row's tokens in their order: `repeat_last_n` and DRY. Rows are [R, 1, V]."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qsample.limits import MAX_REPEAT
from qsample.nn.history import History
from qsample.nn.noise import divide
from qsample.nn.primitives import Tensors, columns, while_any
from qsample.nn.sequence import Past

AT_ONCE, WIDTH = 64, 256  # the tokens that are counted together, and the ids in a row of their table
MOST_PENALTY = 1e30


class Dry(NamedTuple):
    """DRY's settings, as the graph's inputs have them."""

    multiplier: Tensor
    base: Tensor
    allowed_length: Tensor
    last_n: Tensor
    breakers: Tensor  # [R, 1, V]
    start: Tensor


def history_in_window(past: Past, last_n: Tensor, logits: Tensor) -> History:
    """What the penalties see of the latest `last_n` [R, 1, 1] tokens.

    TensorRT has no scatter that adds. So an id is a row and a column of a table, and a matrix product counts them.
    """
    vocab = logits.shape[-1]
    rows = torch.arange(-(-vocab // WIDTH), dtype=torch.int32, device=logits.device)
    places = torch.arange(WIDTH, dtype=torch.int32, device=logits.device)
    window = torch.minimum(last_n, past.position).clamp(max=past.length)

    def count_some(_: Tensor, back: Tensor, counts: Tensor) -> Tensors:
        ids = past.at(back.clamp(max=past.length - 1))  # [R, 1, AT_ONCE]
        row = torch.where((back < window) & (ids >= 0), divide(ids, WIDTH), -1)
        in_row = (row[:, :, None, :] == rows[:, None]).float()
        in_column = (ids.clamp(min=0)[..., None] % WIDTH == places).float()
        return back[-1:] + 1 < window, back + AT_ONCE, counts + (in_row @ in_column).flatten(2)[..., :vocab]

    first = torch.arange(AT_ONCE, dtype=torch.int32, device=logits.device)
    _, counts = while_any(window > 0, (first, torch.zeros_like(logits)), count_some)
    return History(counts > 0, counts > 0, counts.int())


def dry_penalties(past: Past, dry: Dry, is_on: Tensor, logits: Tensor) -> Tensor:
    """What DRY subtracts from each logit.

    Every earlier place in the sequence starts as a match of no tokens with its end. Each round makes the matches one
    token longer, and gives the tokens that follow those that survive the penalty for that length.
    """
    vocab = logits.shape[-1]
    back = columns(past.ring)
    tokens = torch.where((back < dry.last_n) | (dry.last_n < 0), past.at(back), -1)  # [R, 1, W], the latest first
    breakers = dry.breakers[..., :vocab]
    is_breaker = dry.breakers.gather(-1, tokens.clamp(0, dry.breakers.shape[-1] - 1).long()) & (tokens >= 0)
    longest = torch.where(is_breaker, back.float(), float(past.length)).amin(-1, keepdim=True).int()
    longest = torch.minimum(longest, torch.minimum(past.position - dry.start, dry.allowed_length + MAX_REPEAT))
    following = torch.where((tokens >= 0) & (tokens < vocab), tokens, vocab)  # for a match that ends one further back

    def earlier(row: Tensor) -> Tensor:
        return pad(row, (0, 1), value=-1)[..., 1:]

    def lengthen(matches: Tensor, length: Tensor, penalty: Tensor, before: Tensor, table: Tensor) -> Tensors:
        is_penalised = length >= dry.allowed_length
        index = torch.where(matches & is_penalised, following, vocab).long()
        table = torch.scatter(table, -1, index, penalty.expand_as(index))
        wanted = tokens.gather(-1, length.clamp(max=past.length - 1).long())
        matches = matches & (before == wanted) & (wanted >= 0) & (length < longest) & (penalty < MOST_PENALTY)
        penalty = torch.where(is_penalised, (penalty * dry.base).clamp(max=MOST_PENALTY), penalty)
        return matches, length + 1, penalty, earlier(before), table

    # One further place takes the writes of no token. TensorRT wants as many places as writes.
    table = pad(torch.zeros_like(logits), (0, max(1, past.length - vocab)), value=0)
    start = (torch.zeros_like(longest), dry.multiplier, earlier(tokens), table)
    table = while_any(is_on & (earlier(tokens) >= 0), start, lengthen)[-1]
    return table[..., :vocab] * (~breakers).float()

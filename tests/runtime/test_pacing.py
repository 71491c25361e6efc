"""The pacer, against a simulated machine."""

import numpy as np
import pytest

from qsample import SamplingParams
from qsample.runtime.pacing import Pacer
from qsample.runtime.request import Request


def speed_up(pacer, chance, price, rows=1, steps=600):
    """Tokens a unit of time, over plain decoding's, when a draft position costs `price` plain steps."""
    rng, tokens, seconds = np.random.default_rng(0), 0, 0
    requests = [Request([], 0, SamplingParams(), 0, frozenset(), 0) for _ in range(rows)]
    for _ in range(steps):
        count = pacer.choose([pacer.chance(request, 0.75) for request in requests], [8] * rows)
        each_kept = np.cumprod(rng.random((rows, count)) < chance, 1).sum(1).tolist()
        pacer.note_time(rows, count, (1 + price * count) * rng.uniform(1, 1.2), sum(each_kept))
        for request, kept in zip(requests, each_kept, strict=True):
            pacer.note_drafts(request, 0.75, count, kept)
            tokens += 1 + kept
        seconds += 1 + price * count
    return tokens / seconds / rows


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6, 0.97])
@pytest.mark.parametrize("price", [0.1, 0.4, 1.2])
def test_it_comes_close_to_the_best_fixed_length_even_when_that_is_none(chance, price, rows):
    best = max(sum(chance**i for i in range(count + 1)) / (1 + price * count) for count in range(9))
    assert speed_up(Pacer(), chance, price, rows) > (0.95 if best == 1 else 0.85 * best)


def test_it_starts_again_when_drafts_get_better():
    pacer = Pacer()
    speed_up(pacer, 0, 0.2)
    assert speed_up(pacer, 0.97, 0.2) > 2


def with_a_draft_model(chance, price, reading, prompt, reply):
    """The same over 4,000 tokens, when the drafter takes `reading` plain steps for each token that it has missed."""
    pacer, rng, tokens, seconds = Pacer(), np.random.default_rng(0), 0, 0
    while tokens < 4000:
        request, backlog, end = Request([], 0, SamplingParams(), 0, frozenset(), 0), prompt, tokens + reply
        while tokens < end:
            count = pacer.choose([pacer.chance(request, 0.75)], [8], backlog)  # it cannot know when the reply ends
            kept = int(np.cumprod(rng.random(count) < chance).sum())
            taken = 1 + price * count + (reading * backlog if count else 0)
            pacer.note_time(1, count, taken, kept, backlog)
            pacer.note_drafts(request, 0.75, count, kept)
            tokens, seconds, backlog = tokens + 1 + kept, seconds + taken, 0 if count else backlog + 1
    return tokens / seconds


@pytest.mark.parametrize("chance", [0, 0.6, 0.97])
@pytest.mark.parametrize(("price", "reading"), [(0.1, 0.01), (0.5, 0.05), (1.2, 0.1)])
@pytest.mark.parametrize(("prompt", "reply"), [(20, 200), (200, 10), (1000, 50)])
def test_a_draft_model_never_costs_five_percent(chance, price, reading, prompt, reply):
    assert with_a_draft_model(chance, price, reading, prompt, reply) > 0.95


def test_a_good_draft_model_is_let_to_read_the_prompt():
    assert with_a_draft_model(0.97, 0.2, 0.03, 200, 200) > 2

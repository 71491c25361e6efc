"""Run a known text through a back end, and see what it would have sampled at each position."""

from collections.abc import Iterator, Sequence

import numpy as np

from qsample.backends import Arrays
from qsample.bundle import Manifest
from qsample.params import SamplingParams
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request

SLOTS = 8
_CHAT = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
_SETTINGS: list[dict] = [_CHAT, {"top_p": 0.95}, {}, {"min_p": 0.05, "presence_penalty": 0.5, "frequency_penalty": 0.2}]


def admit(batch: Batch, slot: int, prompt_length: int, variation: int = 0) -> None:
    """Start a request in `slot`, with settings that take neighbouring slots down different paths of the sampler."""
    params = SamplingParams(logprobs=0, **_SETTINGS[(slot + variation) % len(_SETTINGS)])
    batch.admit(slot, Request([], prompt_length, params, 1000 * variation + slot, frozenset(), 0))


def windows(first: int, last: int, slots: int) -> list[range]:
    """The positions `first` to `last`, shared out among the slots."""
    each = -(-(last + 1 - first) // slots)
    return [range(start, min(start + each, last + 1)) for start in range(first, last + 1, each)]


def forced(
    batch: Batch, manifest: Manifest, ids: Sequence[int], spans: Sequence[range], moving: Arrays
) -> Iterator[tuple[list[int], Arrays]]:
    """Prefill slot i up to `spans[i]`, and decode through it. Yields each step's positions (-1 if idle) and outputs.

    `moving` holds the logits, a row for each span, if the graph is the sampler alone. Refill it between steps.
    """
    for slot, span in enumerate(spans):
        admit(batch, slot, span.start + 1)
        own = {name: np.zeros_like(array[:1]) for name, array in moving.items()}
        for start in range(0, span.start, manifest.max_chunk):
            batch.run(range(slot, slot + 1), [ids[start : min(start + manifest.max_chunk, span.start)]], own)
    for step in range(len(spans[0])):
        positions = [span[step] if step < len(span) else -1 for span in spans]
        yield positions, batch.run(range(len(spans)), [[ids[at]] if at >= 0 else [] for at in positions], moving)

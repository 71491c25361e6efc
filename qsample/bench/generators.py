"""Whole models. Each contender runs the same requests to their full length, whatever tokens come out."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from qsample.bench.machine import peak_mebibytes
from qsample.bench.rounds import FIRST_TOKEN, PEAK, RATE, SECONDS, STEP_RATE, Sample
from qsample.bench.settings import Settings

WARM_UP_TOKENS = 3


class Work(NamedTuple):
    prompts: list[list[int]]
    new_tokens: list[int]
    settings: Settings

    def short(self, slots: int) -> "Work":
        return Work(self.prompts[:slots], [min(n, WARM_UP_TOKENS) for n in self.new_tokens[:slots]], self.settings)

    def static_batches(self, slots: int) -> Iterator["Work"]:
        """Sorted by prompt length, which saves padding. A real caller could not know the outputs' lengths."""
        order = sorted(range(len(self.prompts)), key=lambda index: len(self.prompts[index]))
        for start in range(0, len(order), slots):
            chosen = order[start : start + slots]
            yield Work([self.prompts[i] for i in chosen], [self.new_tokens[i] for i in chosen], self.settings)

    def left_padded(self, pad: int) -> list[list[int]]:
        width = max(map(len, self.prompts))
        return [[pad] * (width - len(prompt)) + prompt for prompt in self.prompts]


class Generator:
    def __init__(self, model: Path, slots: int, threads: int) -> None:
        self.model, self.slots, self.threads = model, slots, threads
        self.load()

    def load(self) -> None:
        raise NotImplementedError

    def run(self, work: Work) -> list[float]:
        """Returns `time.perf_counter()` at each request's first token."""
        raise NotImplementedError

    def warm_up(self, work: Work) -> str | None:
        """Prepare for work like this. Returns any setting that was chosen for it."""
        self.run(work.short(self.slots))
        return None

    def host_bytes(self) -> int:
        """What a step with every slot live hands from the model's graph to the host."""
        raise NotImplementedError

    def measure(self, work: Work) -> Sample:
        start = time.perf_counter()
        firsts = self.run(work)
        end = time.perf_counter()
        sample = {
            SECONDS: end - start,
            RATE: sum(work.new_tokens) / (end - start),
            FIRST_TOKEN: 1000 * (median(firsts) - start),
            PEAK: peak_mebibytes(),
        }
        if len(work.prompts) <= self.slots and min(work.new_tokens) == max(work.new_tokens) > 1:
            sample[STEP_RATE] = (work.new_tokens[0] - 1) / (end - max(firsts))
        return sample

"""The work that every contender is given, and the base classes that time a whole model or a sampler alone on it."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from qsample.bench.machine import peak_mebibytes
from qsample.bench.rounds import FIRST_TOKEN, PEAK, RATE, SECONDS, STEP, STEP_RATE, Sample

MAX_CONTEXT = 2048
WARM_UP_TOKENS = 3
PROMPT = list(range(100, 132))  # the history that every sampler starts from
SAMPLER_SECONDS, MAX_STEPS = 0.2, 200  # the limits on one measurement of a sampler
Step = Callable[[np.ndarray], float]  # runs a sampler on [slots, V] logits, and returns the seconds that it took


class Settings(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


SETTINGS = {"chat": Settings(0.8, 50, 0.95, 1.1), "nucleus": Settings(top_p=0.95), "plain": Settings()}


class Work(NamedTuple):
    prompts: list[list[int]]
    new_tokens: list[int]
    settings: Settings

    def short(self, slots: int) -> "Work":
        return Work(self.prompts[:slots], [min(n, WARM_UP_TOKENS) for n in self.new_tokens[:slots]], self.settings)

    def static_batches(self, slots: int) -> Iterator["Work"]:
        """Split the work into batches, sorted by prompt length to save padding. Output lengths count as unknown."""
        order = sorted(range(len(self.prompts)), key=lambda index: len(self.prompts[index]))
        for start in range(0, len(order), slots):
            chosen = order[start : start + slots]
            yield Work([self.prompts[i] for i in chosen], [self.new_tokens[i] for i in chosen], self.settings)

    def left_padded(self, pad: int) -> list[list[int]]:
        width = max(map(len, self.prompts))
        return [[pad] * (width - len(prompt)) + prompt for prompt in self.prompts]


class Generator:
    """A whole model. It runs each request to its full length, whatever tokens come out."""

    def __init__(self, model: Path, slots: int, threads: int, **options: Any) -> None:
        self.model, self.slots, self.threads, self.options = model, slots, threads, options
        self.load()

    def load(self) -> None:
        raise NotImplementedError

    def run(self, work: Work) -> list[float]:
        """Generate all of `work`, and return `time.perf_counter()` at each request's first token.

        A GPU must have finished that token before the clock is read, and all of `work` before this returns.
        """
        raise NotImplementedError

    def warm_up(self, work: Work) -> str | None:
        """Prepare for work like this. Returns any setting that was chosen for it."""
        self.run(work.short(self.slots))
        return None

    def host_bytes(self) -> int:
        """The bytes that the model's graph hands to the host in a step with every slot live."""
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
            sample[STEP] = 1000 / sample[STEP_RATE]
        return sample


class TimedSampler:
    """A sampler alone, state updates included. Every contender is given the same logits."""

    def __init__(self, folder: Path, threads: int) -> None:
        """Load the logits from `logits.npy` in `folder`, where a contender may also keep files of its own."""
        self.folder, self.threads = folder, threads
        self.logits = np.load(folder / "logits.npy")  # [rows, V]

    def start(self, settings: Sequence[Settings]) -> Step:
        """Start a slot for each of `settings`, and return the step to time. Only qsample gets mixed settings."""
        raise NotImplementedError

    def measure(self, settings: Sequence[Settings]) -> Sample:
        """Time the median step. Each step gets freshly copied rows of logits, as if a model had just written them."""
        step, slots = self.start(settings), len(settings)
        times: list[float] = []
        deadline = time.perf_counter() + SAMPLER_SECONDS
        while len(times) < 3 or (time.perf_counter() < deadline and len(times) < MAX_STEPS):
            times.append(step(self.logits.take(np.arange(slots) + len(times) * slots, 0, mode="wrap")))
        return {STEP: 1000 * median(times[1:])}


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start

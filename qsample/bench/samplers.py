"""Samplers alone, state updates included. Each starts from a 32-token prompt and is given the same logits."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from qsample.bench.rounds import STEP, Sample
from qsample.bench.settings import Settings

PROMPT = list(range(100, 132))
SECONDS, MAX_STEPS = 0.2, 200
Step = Callable[[np.ndarray], float]  # seconds that one step over [slots, V] logits took


class TimedSampler:
    def __init__(self, folder: Path, threads: int) -> None:
        """`folder` holds `logits.npy`, and whatever else a contender needs to keep."""
        self.folder, self.threads = folder, threads
        self.logits = np.load(folder / "logits.npy")  # [rows, V]

    def start(self, settings: Sequence[Settings]) -> Step:
        """A slot for each of `settings`. Only qsample is given a mixture."""
        raise NotImplementedError

    def measure(self, settings: Sequence[Settings]) -> Sample:
        """The median step. Each gets other rows, copied just before as a model would just have written them."""
        step, slots = self.start(settings), len(settings)
        times: list[float] = []
        deadline = time.perf_counter() + SECONDS
        while len(times) < 3 or (time.perf_counter() < deadline and len(times) < MAX_STEPS):
            times.append(step(self.logits.take(np.arange(slots) + len(times) * slots, 0, mode="wrap")))
        return {STEP: 1000 * median(times[1:])}


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start

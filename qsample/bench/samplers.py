"""Samplers alone, state updates included. Each starts from a 32-token prompt and is given the same logits."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

from qsample.bench.settings import Settings

PROMPT = list(range(100, 132))
SECONDS, MAX_STEPS = 0.3, 200
Step = Callable[[np.ndarray], float]  # seconds that one step over [slots, V] logits took


class TimedSampler:
    def __init__(self, logits: Path, threads: int) -> None:
        self.logits, self.threads = np.load(logits), threads  # [rows, V]

    def start(self, slots: int, settings: Settings) -> Step:
        raise NotImplementedError

    def milliseconds(self, slots: int, settings: Settings) -> float:
        """The median step. Each gets other rows, copied just before as a model would just have written them."""
        step = self.start(slots, settings)
        times: list[float] = []
        while len(times) < 3 or (sum(times) < SECONDS and len(times) < MAX_STEPS):
            times.append(step(self.logits.take(np.arange(slots) + len(times) * slots, 0, mode="wrap")))
        return 1000 * median(times[1:])


def timed(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class QsampleSampler(TimedSampler):
    def __init__(self, logits: Path, threads: int, bundle: Path) -> None:
        super().__init__(logits, threads)
        self.bundle = bundle

    def start(self, slots: int, settings: Settings) -> Step:
        from qsample.params import SamplingParams
        from qsample.runtime.logits_sampler import LogitsSampler

        sampler = LogitsSampler(self.bundle, slots=slots, threads=self.threads)
        for slot in range(slots):
            sampler.admit(slot, SamplingParams(seed=slot, **settings._asdict()), PROMPT)
        return lambda logits: timed(sampler.step, logits)


class TransformersSampler(TimedSampler):
    """The logits processors and the draw of `generate`."""

    def start(self, slots: int, settings: Settings) -> Step:
        import torch
        import transformers as hf

        torch.set_num_threads(self.threads)
        neutral, history = Settings(), torch.tensor([PROMPT] * slots)
        kinds = {
            "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
            "temperature": hf.TemperatureLogitsWarper,
            "top_k": hf.TopKLogitsWarper,
            "top_p": hf.TopPLogitsWarper,
        }
        processors = hf.LogitsProcessorList(
            kind(getattr(settings, name))
            for name, kind in kinds.items()
            if getattr(settings, name) != getattr(neutral, name)
        )

        def step(logits: np.ndarray) -> None:
            nonlocal history
            probs = processors(history, torch.from_numpy(logits)).softmax(-1)
            history = torch.cat([history, torch.multinomial(probs, 1)], 1)

        return lambda logits: timed(step, logits)

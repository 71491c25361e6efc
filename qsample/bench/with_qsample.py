"""qsample as a contender, through its public classes, with timers around some of their inner calls."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np

from qsample.backends import NATIVE_CUDA, on_cpu
from qsample.backends.cuda.driver import Driver
from qsample.backends.device.capture import CAPTURE_AT
from qsample.backends.runner import empty_arrays
from qsample.backends.state import PagedBackend
from qsample.bench.backends import runnable, target_of
from qsample.bench.machine import peak_mebibytes
from qsample.bench.rounds import ACCEPTED, HOST_SHARE, PEAK, RATE, STEP, Sample
from qsample.bench.workloads import PROMPT, Generator, Settings, Step, TimedSampler, Work, timed
from qsample.bundle import Bundle
from qsample.errors import QsampleError
from qsample.params import SamplingParams
from qsample.runtime.llm import LLM
from qsample.runtime.logits_sampler import LogitsSampler
from qsample.runtime.request import Request

REPEATS = 20  # of a sampler's step on the GPU, which share one wait
CACHE_SHARE = 8  # a paged cache takes at most one part in this many of the GPU's memory, since the peers need theirs


class QsampleGenerator(Generator):
    def load(self) -> None:
        backend = self.options.get("backend") or on_cpu(Bundle(self.model))
        options: dict[str, Any] = self.options | {"backend": backend, "slots": self.slots, "threads": self.threads}
        if isinstance(draft := options.get("speculate"), Path):
            options["speculate"] = runnable(draft, backend, self.slots)
        if backend == NATIVE_CUDA:
            options["kv_cache_memory"] = Driver().gpu().memory // CACHE_SHARE >> 20
        self.llm = LLM(runnable(self.model, backend, self.slots), **options)
        self.engine: Any = self.llm._runner.worker.engine

    def warm_up(self, work: Work) -> str | None:
        backend = self.options.get("backend")
        if backend in (None, "native", "onnxruntime"):
            return super().warm_up(work)
        # The others compile or capture a step for each shape that recurs, which a few tokens would leave undone.
        for _ in range(CAPTURE_AT):
            self.run(work)
        return None if backend == NATIVE_CUDA else Bundle(self.model).manifest.options.dtype

    def generate(self, work: Work) -> list[list[int]]:
        values = work.settings._asdict()
        params = [
            SamplingParams(seed=i, max_tokens=n, ignore_eos=True, **values) for i, n in enumerate(work.new_tokens)
        ]
        outputs = [list(each.token_ids) for each in self.llm.generate(work.prompts, params)]
        if list(map(len, outputs)) != work.new_tokens:
            raise QsampleError("a request ended early: the bundle's context may be too short")
        return outputs

    def run(self, work: Work) -> list[float]:
        firsts: dict[Request, float] = {}
        step = self.engine.step

        def clocked(notify: Callable[[Request], None]) -> None:
            def noting_first(request: Request) -> None:
                if request not in firsts:
                    firsts[request] = time.perf_counter()
                notify(request)

            step(noting_first if len(firsts) < len(work.prompts) else notify)

        with patch.object(self.engine, "step", clocked):
            self.generate(work)
        return list(firsts.values())

    def host_bytes(self) -> int:
        step = dict.fromkeys(("input_ids", "mask_index"), np.zeros((self.slots, 1)))
        return sum(array.nbytes for array in empty_arrays(self.engine.batch.backend.outputs, step).values())

    def second_turn(self, first: Work, reply: list[int]) -> Sample:
        history = first.prompts[0] + self.generate(first)[0]
        return self.measure(Work([history + reply], [1], first.settings))

    def reply(self, message: str, opening: str, seed: int, tokens: int) -> Sample:
        """Time a reply to `message` that begins with `opening`, the reading of the prompt included."""
        prompt = self.llm.chat_prompt([{"role": "user", "content": message}])
        prompt += self.llm._runner.preparation.needs_tokenizer().encode_plain(opening)
        start = time.perf_counter()
        (done,) = self.llm.generate(prompt, SamplingParams(temperature=0.7, seed=seed, max_tokens=tokens))
        sample = {RATE: len(done.token_ids) / (time.perf_counter() - start), PEAK: peak_mebibytes()}
        if self.options.get("speculate"):
            sample[ACCEPTED] = 100 * done.accepted / max(done.drafted, 1)
        return sample

    def host_share(self, work: Work) -> Sample:
        backend, spans = self.engine.batch.backend, []
        is_program = isinstance(backend, PagedBackend)
        owner, name = (backend, "run_kernels") if is_program else (backend.sessions["step"], "run_with_iobinding")
        run = getattr(owner, name)

        def clocked(*arguments: Any) -> None:
            start = time.perf_counter()
            run(*arguments)
            spans.append((start, time.perf_counter()))

        with patch.object(owner, name, clocked):
            self.generate(work)
        # Steady decoding: every prompt is in, and no request has ended.
        steady = spans[-work.new_tokens[0] * 3 // 4 : -work.new_tokens[0] // 8]
        steps = [(after[0] - start, after[0] - end) for (start, end), after in pairwise(steady)]
        return {
            HOST_SHARE: 100 * sum(outside for _, outside in steps) / sum(whole for whole, _ in steps),
            STEP: 1000 * median(whole for whole, _ in steps),
        }


class QsampleSampler(TimedSampler):
    """Times `LogitsSampler.step`, which on a GPU includes the upload. On native-cuda it times the kernels alone."""

    def __init__(self, folder: Path, threads: int, backend: str | None = None) -> None:
        super().__init__(folder, threads)
        self.bundle = sampler_folder(folder, backend)
        self.backend = backend or on_cpu(Bundle(self.bundle))

    def start(self, settings: Sequence[Settings]) -> Step:
        bundle = runnable(self.bundle, self.backend, len(settings))
        sampler = LogitsSampler(bundle, backend=self.backend, slots=len(settings), threads=self.threads)
        for slot, own in enumerate(settings):
            sampler.admit(slot, SamplingParams(seed=slot, **own._asdict()), PROMPT)
        if self.backend != NATIVE_CUDA:
            return lambda logits: timed(sampler.step, logits)
        backend: Any = sampler._batch.backend

        def step(logits: np.ndarray) -> float:
            sampler.step(logits)  # which leaves them on the GPU
            return timed(backend.repeat, REPEATS) / REPEATS

        return step


def sampler_folder(folder: Path, backend: str | None) -> Path:
    """Where in the samplers' `folder` the bundle for this back end lies."""
    return folder / (target_of(backend) or "sampler")

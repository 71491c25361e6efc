"""Whole models. Each contender runs the same requests to their full length, whatever tokens come out."""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qsample.bench.settings import Settings


class Work(NamedTuple):
    prompts: list[list[int]]
    new_tokens: list[int]
    settings: Settings


class Generator:
    def __init__(self, model: Path, slots: int, threads: int) -> None:
        self.model, self.slots, self.threads = model, slots, threads
        self.load()

    def load(self) -> None:
        raise NotImplementedError

    def run(self, work: Work) -> None:
        raise NotImplementedError

    def seconds(self, work: Work) -> float:
        start = time.perf_counter()
        self.run(work)
        return time.perf_counter() - start

    def decode_seconds(self, work: Work) -> float:
        """The time after the first token."""
        return self.seconds(work) - self.seconds(work._replace(new_tokens=[1] * len(work.prompts)))


class QsampleGenerator(Generator):
    def load(self) -> None:
        from qsample.runtime.llm import LLM

        self.llm = LLM(self.model, slots=self.slots, threads=self.threads)

    def run(self, work: Work) -> None:
        from qsample.params import SamplingParams

        values = work.settings._asdict()
        params = [
            SamplingParams(seed=i, max_tokens=n, ignore_eos=True, **values) for i, n in enumerate(work.new_tokens)
        ]
        done = self.llm.generate(work.prompts, params)
        assert [len(each.token_ids) for each in done] == work.new_tokens, "a request ended early"


class GenaiGenerator(Generator):
    def load(self) -> None:
        import onnxruntime_genai as og

        og.disable_telemetry_events()
        config = og.Config(str(self.model))
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {self.threads}}}}}}}}}')
        self.og, self.loaded = og, og.Model(config)

    def run(self, work: Work) -> None:
        params = self.og.GeneratorParams(self.loaded)
        length = len(work.prompts[0]) + max(work.new_tokens)
        params.set_search_options(
            batch_size=len(work.prompts),
            max_length=length,
            min_length=length,
            do_sample=True,
            **work.settings._asdict(),
        )
        generator = self.og.Generator(self.loaded, params)
        generator.append_tokens(np.array(work.prompts, np.int32))
        for _ in range(max(work.new_tokens)):
            generator.generate_next_token()

"""What is measured."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from qsample.bench import generators, models, samplers
from qsample.bench.generators import Work
from qsample.bench.isolated import Isolated
from qsample.bench.rounds import OURS, Result, interleave
from qsample.bench.settings import SETTINGS
from qsample.bundle import Bundle
from qsample.exporter.pipeline import export_sampler

VOCAB = 262144
PROMPT_TOKENS, NEW_TOKENS = 32, 64
Builds = dict[str, tuple[type, Path]]


@dataclass(frozen=True)
class Bench:
    model: str
    threads: int
    rounds: int

    def sampler(self) -> Iterator[Result]:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            logits, bundle = Path(scratch, "logits.npy"), export_sampler(VOCAB, Path(scratch, "sampler"))
            np.save(logits, np.random.default_rng(0).standard_normal((32, VOCAB), np.float32) * 3)
            ours = stack.enter_context(closing(Isolated(samplers.QsampleSampler, logits, self.threads, bundle)))
            theirs = stack.enter_context(closing(Isolated(samplers.TransformersSampler, logits, self.threads)))
            for name, settings in SETTINGS.items():
                for slots in (1, 16):
                    timers = {
                        contender: partial(process.call, "milliseconds", slots, settings)
                        for contender, process in {OURS: ours, "transformers": theirs}.items()
                    }
                    yield Result(f"sampler, V={VOCAB}, {name}, {slots} slots", "ms", interleave(timers, self.rounds))

    def decode(self) -> Iterator[Result]:
        builds: Builds = {OURS: (generators.QsampleGenerator, models.qsample_model(self.model, 256))}
        if models.installed(models.GENAI):
            builds[models.GENAI] = (generators.GenaiGenerator, models.genai_model(self.model))
        for slots in (1, 16):
            yield self._decode(f"decode, float32, {slots} slots", builds, slots)

    def context(self) -> Iterator[Result]:
        sizes = {OURS: 4096, "max-context 256": 256}
        builds: Builds = {
            name: (generators.QsampleGenerator, models.qsample_model(self.model, n)) for name, n in sizes.items()
        }
        for slots in (1, 16):
            yield self._decode(f"decode at max-context 4096, {slots} slots", builds, slots)

    def _decode(self, title: str, builds: Builds, slots: int) -> Result:
        vocab = Bundle(builds[OURS][1]).manifest.num_valid
        prompts = np.random.default_rng(0).integers(vocab // 100, vocab // 2, (slots, PROMPT_TOKENS)).tolist()
        work = Work(prompts, [NEW_TOKENS] * slots, SETTINGS["chat"])

        def rate(process: Isolated) -> float:
            return slots * (NEW_TOKENS - 1) / process.call("decode_seconds", work)

        with ExitStack() as stack:
            timers = {}
            for name, (kind, path) in builds.items():
                process = stack.enter_context(closing(Isolated(kind, path, slots, self.threads)))
                process.call("seconds", work._replace(new_tokens=[4] * slots))
                timers[name] = partial(rate, process)
            return Result(title, "tokens/s", interleave(timers, self.rounds))

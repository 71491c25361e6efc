"""Run one cell of the benchmark's table: build and start its contenders, warm them up, and have them take turns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from qsample.backends import ON_NVIDIA
from qsample.bench import contenders, gpu, machine
from qsample.bench.backends import QNN
from qsample.bench.contenders import Contender
from qsample.bench.isolated import Isolated
from qsample.bench.models import Model, export_options
from qsample.bench.rounds import BANDWIDTH, HOST_BYTES, OURS, STEP_RATE, Cell, Sample, Timer
from qsample.bench.workloads import MAX_CONTEXT, SETTINGS, Work
from qsample.bundle import Bundle
from qsample.errors import QsampleError, first_line

WARM_UP = -1  # the round before the first


@dataclass(frozen=True)
class Load:
    """The size of a workload: its slots, each request's prompt and output lengths, and its sampling settings."""

    slots: int
    prompt_tokens: Sequence[int]
    new_tokens: Sequence[int]
    settings: str = "chat"

    @classmethod
    def even(cls, slots: int, prompt_tokens: int, new_tokens: int, settings: str = "chat") -> "Load":
        return cls(slots, [prompt_tokens] * slots, [new_tokens] * slots, settings)

    def work(self, vocab: int, turn: int) -> Work:
        """The requests of round `turn`. Each round has new prompts, or a contender could reuse what it had cached."""
        random = np.random.default_rng(turn - WARM_UP)
        prompts = [random.integers(max(4, vocab // 100), vocab // 2, n).tolist() for n in self.prompt_tokens]
        return Work(prompts, list(self.new_tokens), SETTINGS[self.settings])


@dataclass(frozen=True)
class Entry:
    """One contender's part in a cell."""

    contender: Contender
    load: Load
    build: Callable[..., Path] | None = None  # replaces the contender's own `build`
    measure: Callable[[Isolated, Work], Sample] = lambda process, work: process.call("measure", work)

    def built(self, model: Model) -> Path:
        static = {"batch_size": self.load.slots} if self.contender.backend == QNN else {}
        return (self.build or self.contender.build)(model, **static)


@dataclass
class Bench:
    models: list[list[Model]]  # each model, at each of its precisions
    threads: int
    rounds: int
    backend: str | None = None  # None is the faster of the CPU's two for each bundle
    _failed_builds: dict[tuple[str, Model], str] = field(default_factory=dict)

    @cached_property
    def bandwidth(self) -> float | None:
        """In bytes a second, of the memory that holds the weights. WebGPU does not give its device's."""
        if self.backend in ON_NVIDIA:
            return gpu.bandwidth()
        return None if self.backend == "webgpu" else machine.bandwidth(self.threads)

    @property
    def ours(self) -> Contender:
        return contenders.ours(self.backend)

    @property
    def peers(self) -> list[Contender]:
        return contenders.peers_of(self.backend)

    @property
    def every_model(self) -> list[Model]:
        return [model for precisions in self.models for model in precisions]

    @property
    def main_model(self) -> Model:
        """The first model at its last precision, for the suites that are too long to run on every model."""
        return self.models[0][-1]

    def against_peers(self, cell: Cell, model: Model, load: Load) -> Cell:
        entries, length = {OURS: Entry(self.ours, load)}, max(load.prompt_tokens) + max(load.new_tokens)
        for peer in (peer for peer in self.peers if model.precision in peer.precisions):
            is_short = peer.is_qsample and length > MAX_CONTEXT  # a graph's context is fixed by its export
            entries[peer.name] = Entry(peer, load, partial(peer.build, max_context=length) if is_short else None)
        return self.run(cell, model, entries)

    def run(self, cell: Cell, model: Model, entries: dict[str, Entry]) -> Cell:
        if options := export_options(model, self.backend):
            cell.notes[OURS] = " ".join(f"{name}={value}" for name, value in options.items())
        vocab = Bundle(entries[OURS].built(model)).manifest.num_valid
        with ExitStack() as stack:
            timers = {}
            for name, entry in entries.items():
                with noting_absence(cell.absent, name):
                    path = self._build(entry, model)
                    process = Isolated(entry.contender.generator, path, entry.load.slots, self.threads)
                    stack.enter_context(closing(process))
                    if note := process.call("warm_up", entry.load.work(vocab, WARM_UP)):
                        cell.notes[name] = ", ".join(filter(None, [cell.notes.get(name), note]))
                    timers[name] = self._timer(entry, process, vocab, entry.contender.weight_bytes(path))
                if OURS in cell.absent:
                    break
            return cell.interleave(timers, self.rounds)

    def _build(self, entry: Entry, model: Model) -> Path:
        key = (entry.contender.name, model)
        if key not in self._failed_builds:
            try:
                entry.contender.check_installed()
                return entry.built(model)
            except QsampleError as error:
                self._failed_builds[key] = str(error)
        raise QsampleError(self._failed_builds[key])

    def _timer(self, entry: Entry, process: Isolated, vocab: int, weight_bytes: int) -> Timer:
        host_bytes, bandwidth = process.call("host_bytes"), self.bandwidth

        def timer(turn: int) -> Sample:
            sample = entry.measure(process, entry.load.work(vocab, turn)) | {HOST_BYTES: host_bytes}
            if bandwidth and STEP_RATE in sample:
                sample[BANDWIDTH] = 100 * weight_bytes * sample[STEP_RATE] / bandwidth
            return sample

        return timer


@contextmanager
def noting_absence(absent: dict[str, str], name: str) -> Iterator[None]:
    """Record in `absent` why a contender could not start, whichever library raised the error."""
    try:
        yield
    except Exception as error:
        absent[name] = first_line(error)

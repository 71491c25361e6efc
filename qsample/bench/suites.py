"""The benchmark's suites. Each is a function that yields its cells, and is listed in `qsample.cli.bench.SUITES`."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from qsample.backends import as_opened, on_cpu
from qsample.backends.caching import Caching
from qsample.bench import logits
from qsample.bench.backends import QNN, target_of
from qsample.bench.contenders import Contender
from qsample.bench.harness import Bench, Entry, Load, noting_absence
from qsample.bench.isolated import Isolated
from qsample.bench.rounds import FIRST_TOKEN, HOST_SHARE, OURS, RATE, STEP, STEP_RATE, Cell, Sample, Timer
from qsample.bench.speculation import speculation as speculation
from qsample.bench.with_qsample import sampler_folder
from qsample.bench.workloads import SETTINGS, Settings, Work
from qsample.bundle import Bundle
from qsample.exporter.pipeline import export_sampler

HISTORY, TURN = 500, 16  # tokens in a chat so far, and in one message
LONG = 6000  # tokens of context, if the model has that many


def applies(suite: str, backend: str | None) -> bool:
    if suite == "host":  # which needs a step to be one call that returns when its work is done
        return backend in (None, "native", "onnxruntime")
    return (suite, backend) != ("sampler", QNN)  # that suite runs one bundle at several numbers of slots


def sampler(bench: Bench) -> Iterator[Cell]:
    with _samplers(bench, logits.normal()) as (processes, absent):
        yield from _sampler_cells(bench, f"sampler, V={logits.VOCAB}, normal logits", processes, absent)
        chat, ours = [SETTINGS["chat"]], processes[OURS]
        timers = {OURS: _sampling(ours, [*chat * 15, SETTINGS["plain"]]), "16 chat slots": _sampling(ours, chat * 16)}
        yield Cell("sampler, 15 chat slots and 1 plain", STEP, against_itself=True).interleave(timers, bench.rounds)
        timers = {OURS: _sampling(ours, chat * 160), "10 steps of 16 slots": _sampling(ours, chat * 16, times=10)}
        yield Cell("sampler, 160 chat slots", STEP, against_itself=True).interleave(timers, bench.rounds)
    if model := next(filter(logits.can_read, bench.every_model), None):
        rows = logits.real(model)
        with _samplers(bench, rows) as (processes, absent):
            title = f"sampler, V={rows.shape[1]}, {Path(model.name).name} logits"
            yield from _sampler_cells(bench, title, processes, absent)


def decode(bench: Bench) -> Iterator[Cell]:
    for model in bench.every_model:
        for slots in (1, 16):
            cell = Cell(f"decode, {model.title}, {_slots(slots)}", RATE)
            yield bench.against_peers(cell, model, Load.even(slots, 32, 64))


def mixed(bench: Bench) -> Iterator[Cell]:
    # Log-uniform from 8 to 80: most requests are short and a few are long, as in a server's traffic.
    lengths, random = np.geomspace(8, 80, 64).round().astype(int), np.random.default_rng(0)
    load = Load(16, random.permutation(lengths).tolist(), random.permutation(lengths).tolist())
    for model in bench.every_model:
        yield bench.against_peers(Cell(f"64 mixed requests, {model.title}, 16 slots", RATE), model, load)


def plain(bench: Bench) -> Iterator[Cell]:
    for model in bench.models[-1]:
        cell = Cell(f"no filter, {model.title}, 64 slots", RATE)
        yield bench.against_peers(cell, model, Load.even(64, 8, 8, "plain"))


def prefill(bench: Bench) -> Iterator[Cell]:
    for model in bench.every_model:
        yield bench.against_peers(Cell(f"prefill 512, {model.title}", FIRST_TOKEN), model, Load.even(1, 512, 1))


def long(bench: Bench) -> Iterator[Cell]:
    for model in bench.every_model:
        bundle = Bundle(bench.ours.build(model))
        opened = as_opened(bundle, Caching(), bench.backend or on_cpu(bundle), 1)
        length = min(LONG, opened.manifest.max_context - 64)
        cell = Cell(f"decode after {length} tokens, {model.title}", STEP_RATE)
        yield bench.against_peers(cell, model, Load.even(1, length, 64))


def chat(bench: Bench) -> Iterator[Cell]:
    def second_turn(process: Isolated, work: Work) -> Sample:
        opening, reply = work.prompts[0][:-TURN], work.prompts[0][-TURN:]
        return process.call("second_turn", Work([opening], [TURN], work.settings), reply)

    load = Load.even(1, HISTORY, 1)
    entries = {OURS: Entry(bench.ours, load, measure=second_turn), "first turn": Entry(bench.ours, load)}
    cell = Cell(f"second turn after {HISTORY} tokens, {bench.main_model.title}", FIRST_TOKEN, against_itself=True)
    yield bench.run(cell, bench.main_model, entries)


def host(bench: Bench) -> Iterator[Cell]:
    for slots, steps in ((1, 128), (64, 16)):
        load = Load.even(slots, 4, steps)
        entry = Entry(bench.ours, load, measure=lambda ours, work: ours.call("host_share", work))
        cell = Cell(f"host time, {bench.main_model.title}, {_slots(slots)}", HOST_SHARE)
        yield bench.run(cell, bench.main_model, {OURS: entry})


def scaling(bench: Bench) -> Iterator[Cell]:
    """Compare ten times the work with a small load. An equal rate means that it took ten times as long."""
    small = Entry(bench.ours, Load.even(4, 8, 8))
    loads = {"40 requests through 4 slots": Load(4, [8] * 40, [8] * 40), "40 slots": Load.even(40, 8, 8)}
    for name, load in loads.items():
        cell = Cell(f"{name}, {bench.main_model.title}", RATE, against_itself=True)
        yield bench.run(cell, bench.main_model, {OURS: Entry(bench.ours, load), "4 requests in 4 slots": small})


def context(bench: Bench) -> Iterator[Cell]:
    """Compare a large context with a small one. That takes two exports, so a given bundle has no such cells."""
    model, sizes = bench.models[0][0], {OURS: 4096, "max-context 256": 256}
    for slots in () if model.bundle else (1, 16):
        load = Load.even(slots, 32, 32)
        builds = {name: partial(bench.ours.build, max_context=size) for name, size in sizes.items()}
        entries = {name: Entry(bench.ours, load, build) for name, build in builds.items()}
        cell = Cell(f"max-context 4096, {model.title}, {_slots(slots)}", RATE, against_itself=True)
        yield bench.run(cell, model, entries)


@contextmanager
def _samplers(bench: Bench, rows: np.ndarray) -> Iterator[tuple[dict[str, Isolated], dict[str, str]]]:
    """Each contender's sampler over these logits, and why any is absent."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        np.save(folder / "logits.npy", rows)

        def start(contender: Contender) -> Isolated:
            contender.check_installed()
            if contender.is_qsample:
                bundle = sampler_folder(folder, contender.backend)
                export_sampler(rows.shape[1], bundle, target=target_of(contender.backend))
            return stack.enter_context(closing(Isolated(contender.sampler, folder, bench.threads)))

        processes, absent = {OURS: start(bench.ours)}, dict[str, str]()
        for peer in bench.peers:
            with noting_absence(absent, peer.name):
                processes[peer.name] = start(peer)
        yield processes, absent


def _sampler_cells(bench: Bench, title: str, processes: dict[str, Isolated], absent: dict[str, str]) -> Iterator[Cell]:
    for kind, settings in SETTINGS.items():
        for slots in (1, 16):
            timers = {name: _sampling(process, [settings] * slots) for name, process in processes.items()}
            yield Cell(f"{title}, {kind}, {_slots(slots)}", STEP, absent=dict(absent)).interleave(timers, bench.rounds)


def _sampling(process: Isolated, settings: Sequence[Settings], times: int = 1) -> Timer:
    return lambda _: {STEP: times * process.call("measure", settings)[STEP]}


def _slots(count: int) -> str:
    return "1 slot" if count == 1 else f"{count} slots"

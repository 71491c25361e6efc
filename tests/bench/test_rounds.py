import itertools

import pytest

from qsample import QsampleError
from qsample.bench import rounds
from qsample.bench.harness import WARM_UP, Load
from qsample.bench.rounds import RATE, STEP, Cell


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(rounds, "SETTLE_SECONDS", 0)


def values(cell):
    return {name: [sample[cell.unit] for sample in samples] for name, samples in cell.samples.items()}


def test_contenders_take_turns_and_start_in_rotation():
    clock = itertools.count(1)
    cell = Cell("", STEP).interleave(dict.fromkeys(["qsample", "b", "c"], lambda _: {STEP: next(clock)}), 2)
    assert values(cell) == {"qsample": [1, 6], "b": [2, 4], "c": [3, 5]}


def test_ratios_are_taken_within_a_round_against_the_best_peer():
    figures = {"qsample": [1, 8], "slow": [4, 64], "fast": [2, 24]}
    cost, rate = (
        Cell("", unit, {name: [{unit: value} for value in each] for name, each in figures.items()})
        for unit in (STEP, RATE)
    )
    assert (cost.best_peer, cost.ratios("fast")) == ("fast", [2, 3])
    assert (rate.best_peer, rate.ratios("slow")) == ("slow", [1 / 4, 1 / 8])


def test_a_hopeless_peer_is_dropped_and_a_failing_one_is_excused():
    def failing(_):
        raise QsampleError("out of memory")

    timers = {name: lambda _, ms=ms: {STEP: ms} for name, ms in {"qsample": 9, "near": 1, "far": 4}.items()}
    cell = Cell("", STEP).interleave(timers | {"failing": failing}, 2)
    assert values(cell) == {"qsample": [9, 9], "near": [1, 1], "far": [4]}
    assert (cell.dropped, cell.absent) == (["far"], {"failing": "out of memory"})


def test_a_round_gives_everyone_the_same_prompts_and_no_other_round_has_them():
    load = Load.even(2, 8, 4)
    assert load.work(1000, 0) == load.work(1000, 0)
    starts = [tuple(prompt[:2]) for turn in (WARM_UP, 0, 1) for prompt in load.work(1000, turn).prompts]
    assert len(set(starts)) == 6

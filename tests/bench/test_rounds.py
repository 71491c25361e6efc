from click.testing import CliRunner

from qsample.bench import rounds, suites
from qsample.cli import main


def test_contenders_take_turns_and_start_in_rotation(monkeypatch):
    monkeypatch.setattr(rounds, "SETTLE_SECONDS", 0)
    clock = iter(range(6))
    assert rounds.interleave(dict.fromkeys("abc", lambda: next(clock)), 2) == {"a": [0, 5], "b": [1, 3], "c": [2, 4]}


def test_ratios_are_taken_within_a_round_against_the_best_peer():
    samples = {"qsample": [1, 10], "slow": [9, 90], "fast": [2, 30]}
    cost, rate = rounds.Result("", "ms", samples), rounds.Result("", "tokens/s", samples)
    assert (cost.best_peer, cost.ratios("fast")) == ("fast", [2, 3])
    assert (rate.best_peer, rate.ratios("slow")) == ("slow", [1 / 9, 1 / 9])


def test_the_command_runs_every_contender(monkeypatch):
    monkeypatch.setattr(suites, "VOCAB", 1000)
    result = CliRunner().invoke(main, ["bench", "--suite", "sampler", "--rounds", "1"], catch_exceptions=False)
    assert result.stdout.count("x transformers") == 6

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

from qsample.bench import contenders, harness, machine, rounds, workloads
from qsample.bench.rounds import FIRST_TOKEN, HOST_SHARE, PEAK, STEP
from qsample.bench.workloads import SETTINGS
from qsample.cli import main

VOCAB = 256
GENAI, LLAMA_CPP, TRANSFORMERS = contenders.PEERS


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)


def timed_cells(model, folder, *suites):
    result = bench("--model", model, *suites, "--rounds", 1, "--threads", 1, "-o", folder)
    assert result.exit_code == 0, result.output
    return result.stdout, json.loads((folder / "bench.json").read_text())["cells"]


@pytest.fixture(autouse=True)
def small_probe_and_no_waiting(monkeypatch):
    monkeypatch.setattr(rounds, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(machine, "PROBE_BYTES", 1 << 16)


def test_a_bundle_is_timed_and_reported_with_the_peers_that_cannot_run(bundle, tmp_path, monkeypatch):
    # Starting a real peer on a model would take longer than all of these tests.
    twin = contenders.ours()._replace(name="twin")
    unbuilt, missing = GENAI._replace(build=lambda _: tmp_path / "nothing"), LLAMA_CPP._replace(modules=("nowhere",))
    monkeypatch.setattr(contenders, "PEERS", (twin, unbuilt, missing))
    output, (prefill,) = timed_cells(bundle("llama"), tmp_path / "out", "--suite", "prefill")
    assert "llama.cpp is absent: not installed" in output
    assert prefill["best_peer"] == "twin"
    assert set(prefill["absent"]) == {"onnxruntime-genai", "llama.cpp"}
    assert {FIRST_TOKEN, PEAK} <= set(prefill["medians"]["qsample"])
    assert prefill["title"] in (tmp_path / "out" / "bench.md").read_text()
    assert prefill["title"] in "".join(ElementTree.parse(tmp_path / "out" / "bench.svg").getroot().itertext())


class InProcess:
    """Stands in for `Isolated`, to save starting a process for each contender."""

    def __init__(self, factory, *arguments):
        self.contender = factory(*arguments)

    def call(self, method, *arguments):
        return getattr(self.contender, method)(*arguments)

    def close(self):
        del self.contender


def test_a_second_turn_and_the_hosts_share_of_a_step_are_timed(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "Isolated", InProcess)
    monkeypatch.setattr("qsample.bench.plot.plot", lambda _, path: path.touch())
    _, (chat, *host) = timed_cells(bundle("llama"), tmp_path, "--suite", "chat", "--suite", "host")
    assert chat["best_peer"] == "first turn"
    assert [0 < cell["medians"]["qsample"][HOST_SHARE] < 100 for cell in host] == [True, True]


@pytest.mark.parametrize("contender", [contenders.ours(), GENAI, TRANSFORMERS], ids=lambda each: each.name)
def test_each_sampler_runs_every_setting(contender, sampler_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "SAMPLER_SECONDS", 0)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    np.save(tmp_path / "logits.npy", np.random.default_rng(0).standard_normal((4, VOCAB), np.float32))
    (tmp_path / "sampler").symlink_to(sampler_bundle(VOCAB))
    for settings in SETTINGS.values():
        assert set(contender.sampler(tmp_path, 1).measure([settings] * 2)) == {STEP}


def test_bad_input_is_refused_before_anything_is_timed(bundle, tmp_path):
    (tmp_path / "file").touch()
    assert "unknown model" in bench("--model", tmp_path / "nothing").output
    assert "cannot write to" in bench("--model", bundle("llama"), "-o", tmp_path / "file").output

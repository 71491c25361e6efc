"""The self-test that a bundle for a device holds, against runtimes that sample wrongly."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from qsample import LogitsSampler, QsampleError, export_sampler
from qsample.backends.onnxruntime.cpu import OnnxRuntimeBackend
from qsample.bundle import Bundle, write_manifest
from qsample.bundle.self_test import SELF_TEST
from qsample.exporter.targets.portable import Portable


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """A bundle for a device's target, whose graph the CPU can run."""
    monkeypatch.setitem(sys.modules, "qsample.exporter.targets.npu", SimpleNamespace(TARGET=Portable()))
    return export_sampler(773, tmp_path / "out", target="npu")


def corrupt(monkeypatch, change):
    """Makes the back end run on inputs as `change` leaves them."""
    bind = OnnxRuntimeBackend.bind

    def wrong_bind(self, rows, inputs):
        step = bind(self, rows, inputs)
        return lambda moving: (change(inputs), step(moving))[1]

    monkeypatch.setattr(OnnxRuntimeBackend, "bind", wrong_bind)


FAULTS = {
    "greedy": lambda inputs: inputs["temperature"].fill(0),
    "other noise": lambda inputs: np.bitwise_xor(inputs["seed"], 1, out=inputs["seed"]),
    "greedy on the dense path": lambda inputs: np.copyto(inputs["temperature"], 0, where=inputs["top_k"] == 0),
}


def test_a_runtime_that_samples_wrongly_is_refused_at_load(folder, monkeypatch):
    LogitsSampler(folder, backend="onnxruntime")
    for change in FAULTS.values():
        with monkeypatch.context() as patch, pytest.raises(QsampleError, match="samples wrongly"):
            corrupt(patch, change)
            LogitsSampler(folder, backend="onnxruntime")


def test_a_self_test_that_does_not_fit_its_graph_is_damage(folder):
    manifest, text = Bundle(folder).manifest, (folder / SELF_TEST).read_text()
    for inputs in ({"heat": [1]}, {"seed": [1, 2]}, {"start_position": [-1]}, {"top_k": "20"}):
        test = json.loads(text)
        test["steps"][0]["inputs"] |= inputs
        (folder / SELF_TEST).write_text(json.dumps(test))
        write_manifest(folder, manifest)
        with pytest.raises(QsampleError, match=f"is damaged: {SELF_TEST}"):
            LogitsSampler(folder, backend="onnxruntime")


def test_a_default_export_has_none(sampler_bundle):
    assert not (sampler_bundle(773) / SELF_TEST).exists()

"""A step with no control flow and its dense graph, on ONNX Runtime, against the one graph of `model.onnx`."""

import sys
from types import SimpleNamespace

import onnx
import pytest

from qsample import LLM, export, export_sampler
from qsample.backends import host as backend
from qsample.exporter.targets.portable import Portable
from qsample.nn.split import StepSampler
from tests.backends import workload
from tests.runtime.test_speculation import assert_same, drafting, requests


class Split(Portable):
    sampler = StepSampler


@pytest.fixture
def dense_runs(monkeypatch):
    """Makes `portable` a split target, and lists the rows that were left to the dense graph."""
    runs, take_rows = [], backend.take_rows
    monkeypatch.setitem(sys.modules, "qsample.exporter.targets.portable", SimpleNamespace(TARGET=Split()))
    monkeypatch.setattr(backend, "take_rows", lambda *arguments: (runs.append(arguments[2]), take_rows(*arguments)))
    return runs


def test_the_sampler_alone_gives_the_same_tokens(sampler_bundle, request, tmp_path):
    expected = workload.sample(sampler_bundle(773), "onnxruntime")
    dense_runs = request.getfixturevalue("dense_runs")
    out = export_sampler(773, tmp_path / "out", target="portable")
    assert not {"If", "Loop"} & {node.op_type for node in onnx.load(out / "model.onnx").graph.node}
    dense_runs.clear()
    assert workload.sample(out, "onnxruntime") == expected
    assert dense_runs and all(0 not in rows for rows in dense_runs)  # slot 0 is greedy


def test_drafts_are_kept_on_the_dense_path_too(checkpoint, llm, dense_runs, tmp_path):
    out = export(checkpoint("llama"), tmp_path / "out", target="portable", speculative_tokens=4)
    dense_runs.clear()
    assert_same(drafting(LLM(out, slots=5, speculate="lookup")).generate(*requests()), llm.generate(*requests()))
    assert len(dense_runs) > 10

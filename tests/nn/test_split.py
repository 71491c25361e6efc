"""A step with no control flow and its dense graph, on ONNX Runtime, against the one graph of `model.onnx`."""

import pytest

from qsample import LLM
from qsample.backends import runner
from tests.backends import workload
from tests.graph import operators
from tests.runtime.test_speculation import assert_same, drafting, requests


@pytest.fixture
def dense_runs(monkeypatch):
    """Lists the rows that each step left to the dense graph."""
    runs, pending_rows = [], runner.pending_rows

    def noting(outputs):
        if len(rows := pending_rows(outputs)):
            runs.append(rows)
        return rows

    monkeypatch.setattr(runner, "pending_rows", noting)
    return runs


@pytest.mark.parametrize("target", ["portable", "onnxruntime"])
def test_the_sampler_alone_gives_the_same_tokens(sampler_bundle, dense_runs, target):
    expected = workload.sample(sampler_bundle(773), "onnxruntime")
    out = sampler_bundle(773, target=target, no_control_flow=True)
    assert (
        not {"If", "Loop"} & operators(out / ("model.onnx" if target == "portable" else f"model.{target}.onnx")).keys()
    )
    dense_runs.clear()
    assert workload.sample(out, "onnxruntime") == expected
    assert dense_runs and all(0 not in rows for rows in dense_runs)  # slot 0 is greedy


def test_drafts_are_kept_on_the_dense_path_too(bundle, llm, dense_runs):
    out = bundle("llama", target="portable", no_control_flow=True, speculative_tokens=4)
    dense_runs.clear()
    assert_same(drafting(LLM(out, slots=5, speculate="lookup")).generate(*requests()), llm.generate(*requests()))
    assert len(dense_runs) > 10

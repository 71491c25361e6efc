"""Whole models on the native back end."""

import numpy as np
import pytest

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, kernels
from qsample.backends import resolve
from qsample.bundle import Bundle
from tests.checkpoints import FAMILIES, NUM_VALID

PROMPTS = [np.random.default_rng(n).integers(4, NUM_VALID, n).tolist() for n in (1, 2, 9, 17, 33, 40)]
SEEDED = [SamplingParams(seed=seed, max_tokens=12, logprobs=5, ignore_eos=True) for seed in range(len(PROMPTS))]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_same_bits_in_any_batch(bundle, family):
    alone = LLM(bundle(family), backend="native", slots=1, threads=1).generate(PROMPTS, SEEDED)
    assert LLM(bundle(family), backend="native", slots=5, threads=2).generate(PROMPTS, SEEDED) == alone


def test_auto_prefers_it_unless_only_the_reference_would_run(bundle, monkeypatch):
    assert resolve("auto", Bundle(bundle("llama"))) == "native"
    monkeypatch.setenv("QSAMPLE_ISA", "plain")
    assert resolve("auto", Bundle(bundle("llama"))) == "onnxruntime"
    monkeypatch.setenv("QSAMPLE_ISA", "mmx")
    with pytest.raises(QsampleError, match="QSAMPLE_ISA must be"):
        LLM(bundle("llama"))


def test_with_no_kernels_a_notice_says_so_and_the_stock_ones_run(sampler_bundle, monkeypatch):
    folder = sampler_bundle(4)
    monkeypatch.setattr(kernels, "library", lambda: None)
    with pytest.warns(UserWarning, match="slower kernels"):
        sampler = LogitsSampler(folder)
    sampler.admit(0, SamplingParams(temperature=0))
    assert sampler.step([[0, 0, 1, 0]]).tolist() == [2]
    with pytest.raises(QsampleError, match="were not built"):
        LogitsSampler(folder, backend="native")


def test_a_bundle_without_its_graph_is_told_what_to_do(bundle):
    with pytest.raises(QsampleError, match="without --quantize fp8"):
        LLM(bundle("llama", quantize="fp8"), backend="native")

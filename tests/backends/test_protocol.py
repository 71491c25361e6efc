"""One suite for every back end. WebGPU stands for those that keep their state in a GPU's memory."""

import numpy as np
import pytest

from qsample import LLM, LogitsSampler, SamplingParams
from qsample.bundle import Bundle
from qsample.verify.checks import verify
from tests.checkpoints import PIECES
from tests.runtime.test_llm import mixed_requests

# For a back end that does not run the default graphs: the export's options for the sampler alone, and for a model.
OWN_GRAPH = {"webgpu": ({"target": "webgpu"}, {"target": "webgpu", "dtype": "float32", "speculative_tokens": 4})}


@pytest.fixture(
    params=[
        "onnxruntime",
        pytest.param("openvino", marks=pytest.mark.openvino),
        "torch",
        pytest.param("webgpu", marks=pytest.mark.webgpu),
    ]
)
def open_on(request, bundle, sampler_bundle):
    """Opens `LLM`, or anything else that takes a bundle and a back end, on a tiny model or a vocabulary size."""
    of_sampler, of_model = OWN_GRAPH.get(request.param, ({}, {}))

    def open_(kind, source, **options):
        path = sampler_bundle(source, **of_sampler) if isinstance(source, int) else bundle(source, **of_model)
        return kind(path, backend=request.param, **options)

    return open_


def test_mixed_requests_give_the_same_tokens_and_log_probabilities(open_on, llm):
    prompts, params = mixed_requests(12)
    params[2] = SamplingParams(seed=2, max_tokens=9, logprobs=3)
    found, expected = open_on(LLM, "llama", slots=3).generate(prompts, params), llm.generate(prompts, params)
    assert [done.token_ids for done in found] == [done.token_ids for done in expected]
    np.testing.assert_allclose(found[2].logprobs, expected[2].logprobs, atol=1e-4)


def test_a_failed_request_fails_alone_and_does_not_poison_its_slot(open_on):
    llm, poison = open_on(LLM, "scripted", slots=2), PIECES.index("C")
    failed, beside, after = llm.generate([[4, 4, 4, poison], [7], [4]], SamplingParams(max_tokens=3))
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "NaN" in failed.error
    assert (beside.token_ids, after.token_ids) == ([10, 11, 12], [5, 9])


def test_the_sampler_alone_keeps_state_breaks_ties_and_reports_bad_rows(open_on):
    sampler = open_on(LogitsSampler, 700, slots=6)
    logits = np.full((6, 700), -np.inf, np.float32)
    logits[0, :2], logits[1, 300:], logits[2, 650], logits[3] = [3, 1.5], 1, 0, 0
    logits[3, 699] = np.nan
    sampler.admit(0, SamplingParams(temperature=0, frequency_penalty=1))
    sampler.admit(1, SamplingParams(top_k=1))
    sampler.admit(2, SamplingParams(temperature=1e-38, repetition_penalty=2), [650, 5])
    for slot in (3, 4):
        sampler.admit(slot, SamplingParams())
    assert [sampler.step(logits).tolist() for _ in range(4)] == [[i, 300, 650, -1, -1, -1] for i in (0, 0, 1, 0)]
    assert sampler.errors == {3: "the logits hold NaN or +inf", 4: "every token is forbidden"}


def test_verify_passes(open_on):
    report = open_on(lambda path, **options: verify(Bundle(path), tokens=64, **options), "llama")
    assert report.passed, report.as_table()

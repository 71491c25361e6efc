import numpy as np
import pytest
from scipy.special import softmax

from qsample import SamplingParams
from tests.graph import VARIANTS, Graph


def test_a_prefill_elsewhere_keeps_a_slots_state_and_reuse_clears_it(small):
    sampler, params, logits = small(2), SamplingParams(temperature=0, presence_penalty=1), [2, 1.5, 0]
    sampler.admit(0, params, [2])
    assert sampler.step(logits) == [0, -1]
    sampler.admit(1, params, [2, 2, 2])
    assert sampler.step(logits) == [1, 0]
    sampler.admit(0, params, [2])
    assert sampler.step(logits) == [0, 1]


def test_frequency_acts_in_the_exported_graph(small):
    sampler = small()
    sampler.admit(0, SamplingParams(temperature=0, frequency_penalty=1))
    assert [sampler.step([3, 1.5])[0] for _ in range(4)] == [0, 0, 1, 0]


def test_an_empty_prompt_is_no_history(small):
    sampler = small()
    sampler.admit(0, SamplingParams(temperature=0, repetition_penalty=2))
    assert sampler.step([2, 1.5, 0]) == [0]


def test_bias_comes_before_the_repetition_penalty(small):
    sampler = small()
    sampler.admit(0, SamplingParams(logit_bias={0: 3, 2: -1}, repetition_penalty=2), [0])
    sampler.step([1, 1, 1])
    np.testing.assert_allclose(sampler.probs[0], softmax([2, 1, 0]), atol=1e-6)


def test_min_tokens_forbids_stop_tokens_whatever_their_bias(small):
    sampler = small()
    sampler.admit(0, SamplingParams(temperature=0, min_tokens=2, stop_token_ids=[0, 1], logit_bias={0: 50}), [2, 2])
    assert [sampler.step([3, 2, 1])[0] for _ in range(3)] == [2, 2, 0]


@pytest.fixture(params=VARIANTS)
def graph(request, sampler_bundle):
    return Graph(sampler_bundle(3, return_probs=True), request.param)


def test_padding_is_not_history(graph):
    row = {"input_ids": [[2, 0, 0]], "num_tokens": 1, "prompt_length": 1}
    assert graph(logits=[2, 1.5, 0], **row, repetition_penalty=2, temperature=0)["tokens"] == 0


@pytest.mark.parametrize("chunks", [[[0, 0, 0, 1]], [[0, 0], [0, 1]], [[0], [0], [0], [1]], [[0, 0, 0], [1]]])
def test_repetition_applies_once_however_the_prompt_is_split(graph, chunks):
    start = 0
    for chunk in chunks:
        row = {"input_ids": [chunk], "num_tokens": len(chunk), "start_position": start, "reset": start == 0}
        out = graph(logits=[4, -1, 1.5], **row, prompt_length=4, repetition_penalty=2)
        start += len(chunk)
        assert (out["tokens"] >= 0) == (start == 4)
    np.testing.assert_allclose(out["probs"][0, 0], softmax([2, -2, 1.5]), atol=1e-6)


def test_presence_and_frequency_count_output_only(graph):
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    out = graph(logits=[2, 2, 2], input_ids=[[0, 0, 1, 1, 1]], num_tokens=5, prompt_length=2, **penalties)
    np.testing.assert_allclose(out["probs"][0, 0], softmax([1, -0.25, 2]), atol=1e-6)
    assert out["repetition_state_out"].tolist() == [[True, True, False]]
    assert out["presence_state_out"].tolist() == [[False, True, False]]
    assert out["frequency_state_out"].tolist() == [[0, 3, 0]]


def test_reset_clears_its_own_row_and_an_idle_row_changes_nothing(graph):
    graph(3, input_ids=[[0, 1]] * 3, num_tokens=2)
    out = graph(3, input_ids=[[2, 2]] * 3, start_position=[2, 0, 2], num_tokens=[1, 1, 0], reset=[0, 1, 0])
    assert out["frequency_state_out"].tolist() == [[1, 1, 1], [0, 0, 1], [1, 1, 0]]
    assert (out["repetition_state_out"] == (out["frequency_state_out"] > 0)).all()
    assert (out["presence_state_out"] == out["repetition_state_out"]).all()
    assert out["status"].ravel().tolist() == [0, 0, 1]

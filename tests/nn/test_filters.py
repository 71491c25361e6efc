import numpy as np
import pytest
from scipy.special import log_softmax

from qsample import LogitsSampler, SamplingParams
from tests.graph import VARIANTS, Graph
from tests.nn.conftest import WIDE

P = np.log([0.5, 0.25, 0.15, 0.10])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 3}, [0.5556, 0.2778, 0.1667, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"top_p": 0.8, "min_p": 0.25}, [0.5556, 0.2778, 0.1667, 0]),
        ({"temperature": 2, "top_p": 0.7}, [0.4435, 0.3136, 0.2429, 0]),
        ({"min_p": 1}, [1, 0, 0, 0]),
        ({"temperature": 1e-38}, [1, 0, 0, 0]),
    ],
)
def test_filters(small, settings, expected):
    sampler = small()
    sampler.admit(0, SamplingParams(seed=1, **settings))
    drawn = {sampler.step(P)[0] for _ in range(60)}
    np.testing.assert_allclose(sampler.probs[0], expected, atol=1e-4)
    assert drawn == set(np.flatnonzero(expected))


@pytest.mark.parametrize("top_k", [-1, 0, 4, 2**31])
def test_top_k_that_is_off_beside_a_greedy_row(small, top_k):
    sampler = small(2)
    sampler.admit(0, SamplingParams(top_k=top_k))
    sampler.admit(1, SamplingParams(temperature=0))
    assert sampler.step(P)[1] == 0
    np.testing.assert_allclose(sampler.probs[0], np.exp(P), atol=1e-6)


@pytest.mark.parametrize("greedy", [{"top_k": 1}, {"temperature": 0}, {"top_p": 0}])
@pytest.mark.parametrize("slots", [1, 7])
def test_greedy_takes_the_lowest_id_of_a_tie(small, greedy, slots):
    sampler = small(slots)
    for slot in range(slots):
        sampler.admit(slot, SamplingParams(seed=slot, **greedy))
    assert {token for _ in range(8) for token in sampler.step([0, 1, 1, -1])} == {1}


def test_greedy_takes_the_lowest_id_of_a_tie_longer_than_the_shortlist(sampler_bundle, on_cpu):
    sampler = LogitsSampler(sampler_bundle(WIDE), backend=on_cpu)
    sampler.admit(0, SamplingParams(temperature=0))
    assert sampler.step((np.arange(WIDE) % 7 == 5)[None]).tolist() == [5]


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}])
def test_tied_tokens_stay_together(small, settings):
    sampler = small()
    sampler.admit(0, SamplingParams(**settings))
    sampler.step(np.log([0.4, 0.25, 0.25, 0.1]))
    np.testing.assert_allclose(sampler.probs[0], np.array([0.4, 0.25, 0.25, 0]) / 0.9, atol=1e-6)


def test_top_k_is_exact_up_to_the_bundles_limit_and_refused_above_it(sampler_bundle, on_cpu):
    sampler = LogitsSampler(sampler_bundle(WIDE, return_probs=True), backend=on_cpu)
    with pytest.raises(ValueError, match="top_k must be at most 512 for this model, got 513"):
        sampler.admit(0, SamplingParams(top_k=513))
    sampler.admit(0, SamplingParams(top_k=512))
    sampler.step(np.linspace(1, 0, WIDE)[None])
    assert np.flatnonzero(sampler.outputs["probs"]).tolist() == list(range(512))


@pytest.mark.parametrize("backend", ["onnxruntime", "native", "torch"])
@pytest.mark.parametrize("vocab", [4, WIDE])
@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.9}], ids=str)
@pytest.mark.parametrize(
    ("where", "value", "reason"),
    [
        (slice(None), np.nan, "NaN"),
        (-1, np.nan, "NaN"),
        (1, np.inf, "inf"),
        (slice(None), -np.inf, "forbidden"),
    ],
)
def test_a_bad_row_fails_alone_with_a_reason(sampler_bundle, backend, vocab, settings, where, value, reason):
    def run(spoil):
        sampler = LogitsSampler(sampler_bundle(vocab), slots=2, backend=backend)
        logits = np.random.default_rng(0).normal(size=(2, vocab))
        logits[0, where] = value if spoil else logits[0, where]
        for slot in (0, 1):
            sampler.admit(slot, SamplingParams(seed=slot, **settings))
        return np.array([sampler.step(logits) for _ in range(4)]), sampler.errors

    (tokens, errors), (healthy, _) = run(True), run(False)
    assert tokens[:, 0].tolist() == [-1] * 4
    assert list(errors) == [0]
    assert reason in errors[0]
    assert tokens[:, 1].tolist() == healthy[:, 1].tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_masks_apply_to_their_own_rows(sampler_bundle, variant):
    masks = np.zeros((3, WIDE), bool)
    masks[0, 3] = masks[1, WIDE - 1] = True  # in the shortlist; far outside it; and no token at all
    logits = np.linspace(5, -5, WIDE)
    out = Graph(sampler_bundle(WIDE), variant)(
        4, logits=logits, num_tokens=1, temperature=[1, 1, 1, 0], token_masks=masks, mask_index=[0, 1, 2, -1]
    )
    assert out["tokens"].ravel().tolist() == [3, WIDE - 1, -1, 0]
    assert out["status"].ravel().tolist() == [0, 0, 3, 0]


def test_log_probabilities_come_from_the_raw_logits(sampler_bundle, on_cpu):
    sampler = LogitsSampler(sampler_bundle(WIDE), backend=on_cpu)
    logits = np.random.default_rng(0).normal(size=(1, WIDE)).astype(np.float32) * 3
    sampler.admit(0, SamplingParams(logprobs=20, temperature=3, logit_bias={7: 100}))
    assert sampler.step(logits).tolist() == [7]
    expected = log_softmax(logits[0].astype(np.float64))
    best = np.argsort(-expected)[:20]
    assert sampler.outputs["top_ids"].ravel().tolist() == best.tolist()
    np.testing.assert_allclose(sampler.outputs["top_logprobs"].ravel(), expected[best], atol=1e-5)
    np.testing.assert_allclose(sampler.outputs["token_logprobs"].item(), expected[7], atol=1e-5)

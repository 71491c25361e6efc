"""The sampler's kernels give every output of the native sampler, to the bit."""

from collections import Counter

import numpy as np
import pytest

from qsample import LogitsSampler, SamplingParams
from qsample.signature import Status
from tests import portability
from tests.backends import workload
from tests.processors import cases

pytestmark = pytest.mark.usefixtures("gpu")
KINDS = portability.SETTINGS | {
    "biases and stops": {"logit_bias": {3: 9.0, 600: 5.0, 77: -3.0}, "min_tokens": 9, "stop_token_ids": [3, 5]}
    | {"top_k": 5, "presence_penalty": -0.5},
    "every filter": {"temperature": 3, "top_k": 400, "top_p": 0.3, "min_p": 0.4, "repetition_penalty": 0.8},
    "greedy with rewards": {"temperature": 0, "frequency_penalty": -2, "repetition_penalty": 0.1},
}


def hard_logits(random, slots, vocab):
    """Half of the rows are full of ties. A few hold NaN or +inf, or have little or nothing that is allowed."""
    logits = random.standard_normal((slots, vocab), np.float32) * 2
    logits[::2] = np.round(logits[::2] * 2) / 2
    for row, oddity in enumerate(random.integers(60, size=slots)):
        if oddity < 2:
            logits[row, random.integers(vocab)] = [np.nan, np.inf][oddity]
        elif oddity < 5:
            logits[row, random.random(vocab) >= [0, 3 / vocab, 0.3][oddity - 2]] = -np.inf
        elif oddity == 5:
            logits[row] = np.where(random.random(vocab) < 0.5, 0.0, -0.0)
    return logits


def compare(folder, kinds, steps):
    """Returns how often each status came."""
    samplers = [LogitsSampler(folder, slots=len(kinds), backend=name, threads=1) for name in ("native-cuda", "native")]
    random, statuses, vocab = np.random.default_rng(0), Counter(), samplers[0].vocab_size
    for step in range(steps):
        for slot in list(samplers[1].errors) if step else range(len(kinds)):
            seed, prompt = int(random.integers(2**63)), random.integers(vocab, size=random.integers(9)).tolist()
            for sampler in samplers:
                sampler.admit(slot, SamplingParams(seed=seed, logprobs=1 if slot % 3 else None, **kinds[slot]), prompt)
        logits = hard_logits(random, len(kinds), vocab)
        for sampler in samplers:
            sampler.step(logits)
        found, expected = (sampler.outputs for sampler in samplers)
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_array_equal(
                found[name].view(np.int32), expected[name].view(np.int32), f"{name}, step {step}"
            )
        statuses.update(expected["status"].ravel().tolist())
    return statuses


@pytest.mark.parametrize("kind", KINDS)
def test_two_thousand_draws(sampler_bundle, kind):
    statuses = compare(sampler_bundle(portability.VOCAB), [KINDS[kind]] * 16, steps=125)
    assert set(statuses) == {Status.OK, Status.INVALID_LOGITS, Status.ALL_MASKED}


@pytest.mark.parametrize(("vocab", "steps"), [(4, 6), (20_000, 3)])
def test_the_distribution_too(sampler_bundle, vocab, steps):
    kinds = [kind for kind in KINDS.values() if vocab > 600 or "logit_bias" not in kind]
    assert compare(sampler_bundle(vocab, return_probs=True), kinds, steps)[Status.OK] > 2 * len(kinds)


def test_a_vocabulary_that_many_blocks_share(sampler_bundle):
    assert compare(sampler_bundle(262_144), list(KINDS.values()), steps=2)[Status.OK] > len(KINDS)


@pytest.mark.parametrize(("vocab", "options", "steps"), [(700, {}, 40), (20_000, {"return_probs": True}, 3)])
def test_the_built_in_processors(sampler_bundle, vocab, options, steps):
    folder, kinds = sampler_bundle(vocab, **options), [*cases.KINDS.values(), {"xtc_probability": 0.5, "top_k": 3}]
    assert compare(folder, kinds, steps)[Status.OK] > 2 * len(kinds)
    runs = zip(*(cases.sample(folder, name, kinds, steps // 3 + 1) for name in ("native-cuda", "native")), strict=True)
    for (*_, found), (*_, expected) in runs:  # in these, runs of tokens recur
        for name, array in expected.outputs.items():
            np.testing.assert_array_equal(found.outputs[name].view(np.int32), array.view(np.int32), name)


def test_a_static_bundle(sampler_bundle):
    folder = sampler_bundle(700, target="onnxruntime", batch_size=4, prefill_length=8)
    assert workload.sample(folder, "native-cuda") == workload.sample(folder, "native")


def test_each_step_may_come_from_another_thread(sampler_bundle):
    assert workload.sample(sampler_bundle(700), "native-cuda") == workload.sample(sampler_bundle(700), "native")

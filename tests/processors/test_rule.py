"""The sampler with processors, against the float64 reference, the eager modules and transformers."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TypicalLogitsWarper

from qsample import LogitsSampler, QsampleError, SamplingParams
from qsample.params import NEUTRAL_BUILT_IN
from qsample.processing import WITHOUT_A_CONTEXT
from tests import reference
from tests.graph import Graph, seed_bytes
from tests.processors import cases
from tests.processors.cases import KINDS, VOCAB


def check_distribution(found, logits, params, prompt, output):
    """A token may be on either side only if it is within rounding of a threshold."""
    near = [reference.distribution(logits, params, prompt, output, nudge=nudge) for nudge in (0, -1e-5, 1e-5)]
    assert any(np.allclose(found, expected, rtol=1e-3, atol=1e-6) for expected in near), params


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_each_slot_gets_its_own_rule(with_everything, backend):
    kinds, changed = cases.mixed(), set()
    for logits, prompts, outputs, sampler in cases.sample(with_everything, backend, kinds):
        for slot, (name, kind) in enumerate(zip(KINDS, kinds, strict=True)):
            params, found = SamplingParams(**kind), sampler.outputs["probs"][slot, 0]
            row = cases.eagerly(logits[slot], prompts[slot] + outputs[slot], kind.get("extra", {}))
            check_distribution(found, row, params, prompts[slot], outputs[slot])
            plain = SamplingParams(**{key: x for key, x in kind.items() if key not in NEUTRAL_BUILT_IN})
            if not np.allclose(found, reference.distribution(row, plain, prompts[slot], outputs[slot]), atol=1e-4):
                changed.add(name)
        raw, drawn = torch.from_numpy(logits).log_softmax(-1).numpy(), sampler.outputs["tokens"]
        np.testing.assert_allclose(sampler.outputs["token_logprobs"], np.take_along_axis(raw, drawn, 1), atol=1e-5)
        assert (sampler.outputs["top_ids"][:, 0, 0] == logits.argmax(-1)).all()
    assert changed == set(KINDS) - {"none"}


def test_every_cpu_runtime_draws_the_same_tokens(with_everything):
    kinds = [*cases.mixed(), {"xtc_probability": 0.5}]
    expected = cases.tokens(with_everything, "torch", kinds)
    assert cases.tokens(with_everything, "native", kinds) == expected
    assert cases.tokens(with_everything, "onnxruntime", kinds) == expected


@pytest.mark.parametrize("variant", ["portable", "native"])
def test_a_bare_graph_takes_a_whole_sequence_at_once(with_everything, variant):
    kinds = [kind for kind in cases.mixed() if "dry_sequence_breakers" not in kind and "logit_bias" not in kind]
    *_, (logits, prompts, outputs, sampler) = cases.sample(with_everything, "native", kinds, steps=3)
    for slot, kind in enumerate(kinds):
        ids, own = [prompts[slot] + outputs[slot]], {key: x for key, x in kind.items() if key != "extra"}
        found = Graph(with_everything, variant)(
            logits=logits[slot],
            input_ids=ids,
            num_tokens=len(ids[0]),
            prompt_length=len(prompts[slot]),
            seed=seed_bytes([slot]),
            **own | kind.get("extra", {}),
        )
        assert found["tokens"][0, 0] == sampler.outputs["tokens"][slot, 0], kind
        assert found["token_state_out"][0, : len(ids[0])].tolist() == ids[0]


@pytest.fixture(scope="module")
def samplers(with_everything):
    return [LogitsSampler(with_everything, backend=name, threads=1) for name in ("native", "onnxruntime")]


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 3), max_size=40),
    st.fixed_dictionaries(
        {"dry_multiplier": st.sampled_from([0.5, 1e6]), "dry_allowed_length": st.integers(0, 4)},
        optional={
            "dry_base": st.sampled_from([0, 1, 1.1, 1e6]),
            "dry_penalty_last_n": st.integers(-1, 30),
            "dry_sequence_breakers": st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), max_size=2),
            "repeat_last_n": st.integers(-1, 30),
            "presence_penalty": st.sampled_from([-1.0, 2.0]),
        },
    ),
)
def test_repeats_in_any_sequence(samplers, prompt, values):
    logits, params = np.linspace(3, -3, VOCAB, dtype=np.float32), SamplingParams(seed=0, **values)
    for sampler in samplers:
        sampler.admit(0, params, prompt)
        sampler.step(logits[None])
        check_distribution(sampler.outputs["probs"][0, 0], logits, params, prompt, [])


def test_dry_by_eye(samplers):
    """After 1 2 3 4 . 1 2 3, a 4 would make the repeat of three tokens a fourth longer."""
    for sampler in samplers:
        sampler.admit(0, SamplingParams(dry_multiplier=0.5, dry_base=3, dry_allowed_length=2), [1, 2, 3, 4, 9, 1, 2, 3])
        sampler.step(np.zeros((1, VOCAB)))
        relative = np.log(sampler.outputs["probs"][0, 0] / sampler.outputs["probs"][0, 0, 0])
        assert relative[4] == pytest.approx(-1.5, abs=1e-5) and np.count_nonzero(relative) == 1


@pytest.mark.parametrize("mass", [0.2, 0.5, 0.95])
def test_typical_p_keeps_the_set_of_transformers(samplers, mass):
    logits = torch.randn(1, VOCAB, generator=torch.Generator().manual_seed(1)) * 2
    scores = logits
    for warper in (
        TemperatureLogitsWarper(1.5),
        TopKLogitsWarper(300),
        MinPLogitsWarper(0.01),
        TypicalLogitsWarper(mass),
    ):
        scores = warper(None, scores)
    for sampler in samplers:
        sampler.admit(0, SamplingParams(temperature=1.5, top_k=300, min_p=0.01, typical_p=mass))
        sampler.step(logits.numpy())
        assert (sampler.outputs["probs"][0, 0] > 0).tolist() == scores[0].isfinite().tolist()


def test_the_ring_wraps_and_longer_windows_are_refused(samplers):
    prompt = [7, 8, 9, *[5] * (WITHOUT_A_CONTEXT - 3), 1, 2, 3, 7, 8, 1, 2]
    for sampler in samplers:
        sampler.admit(0, SamplingParams(dry_multiplier=1), prompt)
        sampler.step(np.zeros((1, VOCAB)))
        assert np.flatnonzero(sampler.outputs["probs"][0, 0] < 1 / VOCAB).tolist() == [3]
        with pytest.raises(QsampleError, match="dry_penalty_last_n must be at most 8192"):
            sampler.admit(0, SamplingParams(dry_multiplier=1, dry_penalty_last_n=9000))


def test_a_bad_row_fails_alone(with_everything):
    kinds, logits = [KINDS["all"]] * 4, cases.repeating_logits(np.random.default_rng(0), 4, VOCAB)
    logits[0, 5], logits[1, 5], logits[2] = np.nan, np.inf, -np.inf
    for backend in ("native", "onnxruntime"):
        sampler = LogitsSampler(with_everything, slots=4, backend=backend)
        for slot, kind in enumerate(kinds):
            sampler.admit(slot, SamplingParams(seed=0, **kind), [1, 2, 1])
        sampler.step(logits)
        assert sampler.outputs["status"].ravel().tolist() == [2, 2, 3, 0]


def test_with_all_off_the_tokens_are_those_of_a_plain_bundle(with_everything, sampler_bundle):
    kinds = [KINDS["none"], {}, {"top_p": 0.9}, {"temperature": 0, "repetition_penalty": 1.3}]
    expected = cases.tokens(sampler_bundle(VOCAB), "onnxruntime", kinds)
    assert all(cases.tokens(with_everything, backend, kinds) == expected for backend in ("native", "onnxruntime"))


def test_only_the_native_kernels_have_them_unasked(with_everything, sampler_bundle):
    plain, kinds = sampler_bundle(VOCAB), list(KINDS.values())
    assert cases.tokens(plain, "native", kinds) == cases.tokens(with_everything, "onnxruntime", kinds)
    with pytest.raises(QsampleError, match=r"dry_multiplier is not in this bundle's graph.*--processor dry\b"):
        LogitsSampler(plain, backend="onnxruntime").admit(0, SamplingParams(dry_multiplier=1))
    for graph in json.loads((plain / "qsample.json").read_text())["graph_details"].values():
        assert [len(graph["signature"][part]) for part in ("inputs", "state")] == [21, 3]

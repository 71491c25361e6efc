"""The exported graph against the float64 reference."""

import functools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qsample import LogitsSampler, SamplingParams
from tests import reference
from tests.graph import VARIANTS, Graph, seed_bytes
from tests.nn.conftest import WIDE

VOCAB = 5003  # not a multiple of any block size
LOGITS = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32)
DRAWS, ROWS = 30_000, 250
# A correct sampler fails one of the tests in this file about once in 500 changes to the generator.
SIGNIFICANCE = 1e-4
CASES = {
    "plain": ({}, 5003),
    "nucleus": ({"top_p": 0.9, "temperature": 1.3}, 3000),
    "small nucleus": ({"top_p": 0.3}, 200),
    "min-p": ({"min_p": 0.02}, 1000),
    "top-k in the shortlist": ({"top_k": 100, "top_p": 0.95, "temperature": 0.8}, 80),
    "top-k past the shortlist": ({"top_k": 500}, 500),
    "penalties": ({"repetition_penalty": 1.8, "presence_penalty": -1.0, "frequency_penalty": 0.5}, 5003),
}


@pytest.fixture(params=["portable", "native"])
def graph(request, sampler_bundle):
    return Graph(sampler_bundle(VOCAB), request.param)


def draw(graph, values, seeds, positions, **more):
    tokens = [
        graph(
            ROWS,
            logits=LOGITS,
            input_ids=-1,
            num_tokens=1,
            seed=seed_bytes(seeds[at : at + ROWS]),
            start_position=positions[at : at + ROWS],
            **values,
            **more,
        )["tokens"]
        for at in range(0, len(seeds), ROWS)
    ]
    return np.concatenate(tokens).ravel()


@pytest.mark.parametrize("consecutive", ["seeds", "positions"])
@pytest.mark.parametrize("case", CASES)
def test_tokens_follow_the_reference(graph, case, consecutive):
    values, least_support = CASES[case]
    prompt, output = (range(1500), [*range(1000, 2500), *range(2000, 2300)]) if case == "penalties" else ((), ())
    counts = np.bincount(np.array(output, int), minlength=VOCAB)
    seen = np.isin(np.arange(VOCAB), [*prompt, *output])
    state = {"frequency_state": counts, "presence_state": counts > 0, "repetition_state": seen}
    ramp, flat = np.arange(DRAWS) + len(output), np.full(DRAWS, 5000)
    seeds, positions = (ramp, flat) if consecutive == "seeds" else (flat, ramp)

    expected = reference.distribution(LOGITS, SamplingParams(**values), prompt, output)
    assert np.count_nonzero(expected) >= least_support
    assert reference.chi_square(draw(graph, values, seeds, positions, **state), expected) > SIGNIFICANCE


def test_the_chi_square_test_notices_a_slightly_wrong_sampler(sampler_bundle):
    tokens = draw(Graph(sampler_bundle(VOCAB)), {"temperature": 1.15}, np.arange(DRAWS), np.zeros(DRAWS))
    assert reference.chi_square(tokens, reference.distribution(LOGITS, SamplingParams())) < SIGNIFICANCE


@pytest.mark.parametrize("consecutive", ["seeds", "positions"])
@pytest.mark.parametrize("top_k", [0, 24])
def test_neighbouring_draws_are_independent(graph, consecutive, top_k):
    ramp, flat = np.arange(DRAWS), np.full(DRAWS, 9)
    seeds, positions = (ramp, flat) if consecutive == "seeds" else (flat, ramp)
    tokens = draw(graph, {"top_k": top_k}, seeds, positions)
    groups = np.arange(VOCAB) % 31
    single = np.bincount(groups, reference.distribution(LOGITS, SamplingParams(top_k=top_k)))
    pairs = groups[tokens[0::2]] * 31 + groups[tokens[1::2]]
    assert reference.chi_square(pairs, np.outer(single, single).ravel()) > SIGNIFICANCE


def test_variants_draw_the_same_tokens(sampler_bundle):
    mixed = {"top_p": np.linspace(0.05, 1, ROWS), "top_k": np.arange(ROWS) % 3 * 90}
    portable, tuned, native = (
        draw(Graph(sampler_bundle(VOCAB), variant), mixed, np.arange(ROWS), np.zeros(ROWS)) for variant in VARIANTS
    )
    assert portable.tolist() == tuned.tolist() == native.tolist()


@functools.cache
def open_sampler(bundle, backend):
    return LogitsSampler(bundle, backend=backend)


# Multiples of 1/8 and powers of two, so that float32 and float64 agree on every tie.
eighths = st.integers(-16, 16).map(lambda n: n / 8)


@settings(max_examples=300)
@example(  # two large weights, and many small ones that are equal
    seed=0,
    spread=0,
    offset=-40,
    tied=False,
    finite=WIDE,
    seen=0,
    ranks={},
    values={"temperature": 0.25, "frequency_penalty": -1.5},
)
@given(
    seed=st.integers(0, 2**32),
    spread=st.sampled_from([0, 0.3, 1, 3, 8]),
    offset=st.sampled_from([-40, 0, 10]),
    tied=st.booleans(),
    finite=st.sampled_from([WIDE, WIDE, 3, 130]),
    seen=st.sampled_from([0, 5, 100, 200]),
    ranks=st.dictionaries(st.sampled_from([0, 1, 127, 128, 129, 9000]), eighths.map(lambda x: 4 * x), max_size=2),
    values=st.fixed_dictionaries(
        {},
        optional={
            "temperature": st.sampled_from([0, 0.25, 1, 2]),
            "top_k": st.sampled_from([1, 2, 50, 127, 128, 129, 512]),
            "top_p": st.sampled_from([0.01, 0.51, 0.93]),
            "min_p": st.sampled_from([0.001, 0.1, 0.9]),
            "repetition_penalty": st.sampled_from([0.5, 2, 4]),
            "presence_penalty": eighths,
            "frequency_penalty": eighths,
            "min_tokens": st.just(9),
        },
    ),
)
def test_the_shortlist_allows_exactly_what_the_dense_rule_allows(
    sampler_bundle, on_cpu, seed, spread, offset, tied, finite, seen, ranks, values
):
    rng = np.random.default_rng(seed)
    grain = 4 if tied else 2**12
    logits = np.round((rng.normal(size=WIDE) * spread + offset) * grain) / grain
    logits[rng.permutation(WIDE)[finite:]] = -np.inf
    by_rank = np.argsort(-logits)
    prompt = rng.choice(by_rank[:300], seen, replace=False).tolist()
    bias = {int(by_rank[rank]): value for rank, value in ranks.items()}
    params = SamplingParams(seed=seed, logit_bias=bias, stop_token_ids=[int(by_rank[0])], **values)

    sampler = open_sampler(sampler_bundle(WIDE, return_probs=True), on_cpu)
    sampler.admit(0, params, prompt)
    # Steer the first outputs to tokens just outside the shortlist, which a negative penalty can lift into play.
    output = by_rank[[140, 140, 5000]].tolist()
    for token in output:
        assert sampler.step(np.where(np.arange(WIDE) == token, 0, -np.inf)[None]) == token
    (token,) = sampler.step(logits[None])
    probs = sampler.outputs["probs"][0, 0]

    tight, exact, loose = (reference.distribution(logits, params, prompt, output, nudge=n) for n in (-1e-5, 0, 1e-5))
    assert loose[token] > 0
    assert not probs[loose == 0].any()
    assert probs[tight > 1e-30].all()
    if np.count_nonzero(tight) == np.count_nonzero(loose):
        np.testing.assert_allclose(probs, exact, rtol=1e-4, atol=1e-12)

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsample import LLM, SamplingParams
from tests.checkpoints import NUM_VALID, PIECES

PENALISED = SamplingParams(
    seed=3, max_tokens=12, ignore_eos=True, repetition_penalty=3, presence_penalty=2, frequency_penalty=1
)


def prompt(seed, length):
    return np.random.default_rng(seed).integers(4, NUM_VALID, length).tolist()


def count_fed(llm):
    """A list that grows by each step's number of tokens."""
    batch, fed = llm._runner.worker.engine.batch, []
    run = batch.run
    batch.run = lambda rows, chunks, *rest, **named: (
        fed.append(sum(map(len, chunks))),
        run(rows, chunks, *rest, **named),
    )[1]
    return fed


def two_conversations(llm):
    first = [llm.generate(prompt(seed, 100), PENALISED)[0] for seed in (0, 1)]
    turns = [prompt(seed, 100) + done.token_ids + [7, 8] for seed, done in enumerate(first)]
    return [llm.generate(turn, PENALISED)[0] for turn in turns]


@pytest.fixture(scope="module")
def uncached(bundle):
    return LLM(bundle("llama"), slots=1, prefix_cache=False)


def test_a_second_turn_computes_only_its_new_tokens_and_penalises_all(bundle, uncached):
    llm = LLM(bundle("llama"), slots=3)
    fed, fed_uncached = count_fed(llm), count_fed(uncached)
    assert two_conversations(llm) == two_conversations(uncached)
    assert [count for count in fed if count > 1] == [100, 100, 3, 3]
    assert [count for count in fed_uncached if count > 1] == [100, 100, 114, 114]


def test_n_samples_share_one_prefill(bundle, uncached):
    llm, params = LLM(bundle("llama"), slots=4), replace(PENALISED, n=6)
    fed = count_fed(llm)
    assert llm.generate(prompt(0, 300), params) == uncached.generate(prompt(0, 300), params)
    assert sum(fed) == 299 + 6 * 12


OVERLAPS = st.lists(
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 90), st.integers(0, 70), st.integers(1, 6)), max_size=7),
    max_size=3,
)


@settings(max_examples=20)
@given(OVERLAPS)
def test_overlapping_prompts_give_the_tokens_that_they_give_alone(llm, uncached, calls):
    check_overlapping_prompts(llm, uncached, calls)


def check_overlapping_prompts(llm, uncached, calls):
    for call in calls:
        prompts = [prompt(stem, shared) + prompt(shared, own) for stem, shared, own, _ in call]
        params = [replace(PENALISED, max_tokens=new) for *_, new in call]
        assert llm.generate(prompts, params) == uncached.generate(prompts, params)


def test_a_failed_prompt_is_not_reused(bundle):
    llm, stem = LLM(bundle("scripted"), slots=2), [3] * 40
    failed, follower = llm.generate([[*stem, PIECES.index("C")], [*stem, 4]])
    assert (failed.finish_reason, follower.token_ids) == ("error", [5, 9])

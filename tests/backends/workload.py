"""Work that any back end must answer as ONNX Runtime on the CPU does."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qsample import LLM, LogitsSampler, SamplingParams

SLOTS = 4
SETTINGS = [
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5, "logprobs": 2},
    {"top_p": 0.95, "presence_penalty": 1.5, "frequency_penalty": 1.0},
    {"min_p": 0.05, "logit_bias": {7: 4.0, 9: -2.0, 30: 3.0}, "frequency_penalty": 2.0},
]
# (prompt, output) lengths. There are more requests than slots; the long prompts keep slot 0 in prefill while the others
# decode; and low slots end early, so that higher ones move down.
LENGTHS = [(3, 2), (5, 9), (5, 14), (5, 20), (600, 3), (1, 4), (11, 16)]


def generate(bundle, backend, slots=SLOTS):
    random = np.random.default_rng(0)
    prompts = [random.integers(4, 20, length).tolist() for length, _ in LENGTHS]
    params = [
        SamplingParams(seed=index, max_tokens=count, ignore_eos=True, **SETTINGS[index % len(SETTINGS)])
        for index, (_, count) in enumerate(LENGTHS)
    ]
    return LLM(bundle, backend=backend, slots=slots, threads=1).generate(prompts, params)


def assert_same(found, expected, tolerance=1e-3):
    assert [len(each.token_ids) for each in expected] == [count for _, count in LENGTHS]
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert found[1].logprobs == pytest.approx(expected[1].logprobs, abs=tolerance)


def sample(bundle, backend, steps=12):
    """The sampler alone, with each step in a new thread. Slot 1 fails on the way and is given another request."""
    sampler = LogitsSampler(bundle, slots=SLOTS, backend=backend, threads=1)
    for slot, settings in enumerate(SETTINGS):
        sampler.admit(slot, SamplingParams(seed=slot, **settings), [slot, 5, 6, 7])
    logits = np.random.default_rng(1).normal(0, 3, (SLOTS, sampler.vocab_size)).astype(np.float32)
    tokens = []
    for step in range(steps):
        fed = logits.copy()
        if step == 5:
            fed[1] = np.nan
        if step == 7:
            sampler.admit(1, SamplingParams(seed=9, presence_penalty=2.0), [1, 2])
        with ThreadPoolExecutor(1) as thread:
            tokens.append(thread.submit(sampler.step, fed).result().tolist())
    return tokens

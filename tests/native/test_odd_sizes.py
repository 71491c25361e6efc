"""Sizes that fill no whole vector move a row's alignment with its place in the batch. That changes no bit."""

import pytest

from qsample import LLM, SamplingParams
from tests.checkpoints import FAMILIES
from tests.runtime.test_scoring import prompts, scoring_error

SMALLER = {"vocab_size": 263, "num_hidden_layers": 2}
ODD = {
    "odd-llama": ("llama", SMALLER),
    "odd-hybrid": (
        "qwen3_next",
        FAMILIES["qwen3-next"][1]
        | SMALLER
        | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 9, "num_experts_per_tok": 7}
        | {"linear_num_key_heads": 3, "linear_num_value_heads": 3},
    ),
}
PARAMS = SamplingParams(seed=0, max_tokens=8, ignore_eos=True, logprobs=5, prompt_logprobs=5)


@pytest.fixture
def odd(bundle, monkeypatch):
    def make(name, **options):
        monkeypatch.setitem(FAMILIES, name, ODD[name])
        return bundle(name, target="onnxruntime", **options)

    return make


def bits(completions):
    return [
        (each.token_ids, each.logprobs, each.top_logprobs, each.prompt_logprobs, each.prompt_top_logprobs)
        for each in completions
    ]


@pytest.mark.parametrize("name", ODD)
def test_log_probabilities_are_equal_alone_in_a_batch_and_after_a_shared_prefix(odd, name):
    folder, (start,) = odd(name), prompts(34)
    given = [start + ending for ending in prompts(7, 7, 7, 7, 2, seed=1)]
    alone = bits(LLM(folder, backend="native", slots=1, threads=1, prefix_cache=False).generate(given, PARAMS))
    assert bits(LLM(folder, backend="native", slots=5, threads=2, prefix_cache=False).generate(given, PARAMS)) == alone
    assert bits(LLM(folder, backend="native", slots=5, threads=2).generate(given, PARAMS)) == alone


@pytest.mark.parametrize("name", ODD)
def test_they_are_transformers_too(odd, checkpoint, name):
    assert scoring_error(LLM(odd(name), backend="native"), checkpoint(name), prompts(30, 27)) < 1e-4


def test_a_token_scores_what_it_was_drawn_with_on_any_instruction_set(odd, monkeypatch):
    folder, (prompt,) = odd("odd-llama"), prompts(9)
    (drawn,) = LLM(folder, backend="native").generate([prompt], PARAMS)
    monkeypatch.setenv("QSAMPLE_ISA", "plain")
    (scored,) = LLM(folder, backend="native").generate([prompt + drawn.token_ids], PARAMS)
    assert (scored.prompt_logprobs[9:], scored.prompt_top_logprobs[9:]) == (drawn.logprobs, drawn.top_logprobs)

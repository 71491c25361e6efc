import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from click.testing import CliRunner
from transformers.modeling_layers import MtpModel

from qsample import LLM, SamplingParams, export
from qsample.cli import main
from tests.backends.stand_ins import stand_in_gpu
from tests.checkpoints import NUM_VALID
from tests.runtime.test_constraints import SCHEMAS
from tests.runtime.test_llm import SETTINGS

EVERYTHING = [
    *SETTINGS,
    {"top_k": 1},
    {"top_k": 4, "temperature": 0.5, "n": 2},
    {"temperature": 0.3, "repetition_penalty": 0.6, "logprobs": 2},
    {"temperature": 0, "stop": ["aa", "b"], "logit_bias": {68: 4}},
    {"temperature": 0.2, "no_repeat_ngram_size": 3, "bad_words": ["a", [9, 9]], "suppress_tokens": [10]},
    {"json_schema": SCHEMAS[1]},
    {"regex": "(abc){3,9}"},
    {"choices": ["xyxyxyxy", "xyxyxz"]},
    {"num_beams": 2},
]


@pytest.fixture(scope="module")
def target(bundle):
    return bundle("llama", speculative_tokens=4)


def drafting(llm, lengths=(4, 2, 4, 0, 1, 3)):
    """Draft by a fixed pattern, and not by the clock."""
    pattern = itertools.cycle(lengths)
    llm._runner.worker.engine.speculation.pacer.choose = lambda *_: next(pattern)
    return llm


def requests(count=32, longest=300):
    rng = np.random.default_rng(1)
    prompts = [np.resize(rng.integers(4, NUM_VALID, 7), rng.choice([1, 2, 20, longest])).tolist() for _ in range(count)]
    settings = itertools.cycle(EVERYTHING)
    return prompts, [
        SamplingParams(seed=i, max_tokens=int(rng.integers(3, 40)), **next(settings)) for i in range(count)
    ]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert replace(ours, logprobs=None, top_logprobs=None) == replace(theirs, logprobs=None, top_logprobs=None)
        if theirs.logprobs:
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
            assert list(map(list, ours.top_logprobs)) == list(map(list, theirs.top_logprobs))
    assert 0 < sum(each.accepted for each in found) < sum(each.drafted for each in found)


@pytest.mark.parametrize("drafter", ["lookup", "a close model", "a poor model with a short context"])
def test_each_drafter_leaves_mixed_requests_as_they_were(bundle, target, llm, drafter):
    models = {"a close model": lambda: bundle("llama", quantize="fp8"), "lookup": lambda: "lookup"}
    speculating = drafting(LLM(target, slots=5, speculate=models.get(drafter, lambda: bundle("gpt2"))()))
    assert_same(speculating.generate(*requests()), llm.generate(*requests()))


@pytest.mark.parametrize("backend", [pytest.param("openvino", marks=pytest.mark.openvino), "torch"])
def test_other_back_ends_verify_drafts_under_masks(target, llm, backend):
    speculating = drafting(LLM(target, slots=3, backend=backend, speculate="lookup"))
    assert_same(speculating.generate(*requests(16, 30)), llm.generate(*requests(16, 30)))


def test_the_tensorrt_back_end_stays_within_its_profiles(target, llm):
    with stand_in_gpu() as gpu:
        speculating = drafting(LLM(gpu.compiled(target), slots=3, backend="tensorrt", speculate="lookup"))
        assert_same(speculating.generate(*requests(16, 30)), llm.generate(*requests(16, 30)))


def test_a_draft_model_has_the_targets_noise_and_penalties(bundle, target):
    """So the model itself is a perfect drafter, even after drafts that a mask made it take back."""
    llm = drafting(LLM(target, slots=3, speculate=bundle("llama")))
    done = llm.generate(["Hi"] * 7, [SamplingParams(seed=i, max_tokens=30, **own) for i, own in enumerate(SETTINGS)])
    assert [each.accepted for each in done] == [each.drafted for each in done]
    assert sum(each.accepted for each in done) > 100
    penalised = SamplingParams(seed=0, max_tokens=60, frequency_penalty=3, repetition_penalty=2, top_k=30)
    banned = llm.generate("Hi", penalised)[0].token_ids[2:20:3]
    (done,) = llm.generate("Hi", replace(penalised, suppress_tokens=banned))
    assert done.accepted >= 0.8 * done.drafted > 0


class Scripted:
    """Drafts what it is told to."""

    def __init__(self, llm, script):
        self.script = script
        drafting(llm, [4])._runner.worker.engine.speculation.drafter = self

    def confidence(self, request):
        return 0.5

    def backlog(self, request):
        return 0

    def propose(self, rows, requests, counts):
        return [self.script(request)[:count] for request, count in zip(requests, counts, strict=True)]


@pytest.mark.parametrize("draft", [[0.6, 0.3, 0.1], [1, 0, 0]])
def test_output_follows_the_target_whatever_the_draft_follows(target, draft):
    llm, rng, ids = LLM(target, slots=64, speculate="lookup"), np.random.default_rng(0), [5, 6, 7]
    Scripted(llm, lambda _: rng.choice(ids, 4, p=draft).tolist())
    # At this temperature the model's own logits are next to nothing, and the biases are the distribution.
    biases = dict(zip(ids, 1e4 * (20 + np.log([0.1, 0.6, 0.3])), strict=True))
    done = llm.generate([9], SamplingParams(seed=0, n=64, max_tokens=40, temperature=1e4, logit_bias=biases))
    counts = np.bincount([token for each in done for token in each.token_ids])[5:]
    assert scipy.stats.chisquare(counts, np.array([0.1, 0.6, 0.3]) * 64 * 40).pvalue > 1e-3
    assert sum(each.accepted for each in done) > 100


def test_drafts_past_a_grammars_end_leave_no_trace(target):
    llm, (a, b, c, eos) = LLM(target, slots=2, speculate="lookup"), (68, 69, 70, 1)
    params = [SamplingParams(seed=seed, regex="ab", frequency_penalty=1) for seed in (0, 1)]
    Scripted(llm, lambda request: [a, b, eos, c] if request.seed == 1 and not request.generated else [])
    done = llm.generate([[9], [9]], params)
    assert [(each.text, each.token_ids, each.accepted) for each in done] == [("ab", [a, b, eos], n) for n in (0, 2)]
    counts = llm._runner.worker.engine.batch.backend.state["frequency_state"]
    assert [np.flatnonzero(row).tolist() for row in counts] == [[a, b], [a, b]]


def test_drafts_stop_at_the_end_of_the_context(target, llm):
    request = [[5, 6] * 317], SamplingParams(seed=0, ignore_eos=True, logit_bias={5: 30})
    (done,) = drafting(LLM(target, speculate="lookup"), [4]).generate(*request)
    assert [done] == llm.generate(*request)
    assert done.accepted > 0


@pytest.fixture(scope="module")
def deepseek(bundle):
    return bundle("deepseek3", speculative_tokens=3)


def test_the_mtp_head_leaves_mixed_requests_as_they_were(bundle, deepseek):
    speculating = drafting(LLM(deepseek, slots=4, speculate="mtp"))
    assert_same(speculating.generate(*requests(32, 40)), LLM(bundle("deepseek3")).generate(*requests(32, 40)))
    # Where the noise decides nearly everything, only a drafter with the target's own noise can guess.
    (done,) = speculating.generate("Hi", SamplingParams(seed=0, temperature=100, max_tokens=50, ignore_eos=True))
    assert done.accepted > 0.7 * done.drafted > 0


@torch.no_grad()
def test_the_mtp_head_drafts_what_transformers_own_does(checkpoint, deepseek):
    llm, seen = drafting(LLM(deepseek, slots=1, speculate="mtp")), []
    drafter = llm._runner.worker.engine.speculation.drafter
    propose = drafter.propose
    drafter.propose = lambda rows, live, n: (seen.append((list(live[0].tokens), propose(rows, live, n))), seen[-1][1])[
        1
    ]
    llm.generate([5, 6, 7, 8], SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("deepseek3"))
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]
    head = MtpModel.from_pretrained(model)
    assert len(seen) > 10
    for tokens, (drafts,) in seen[:-1]:  # the last token has no room for a draft
        ids = torch.tensor([tokens])
        hidden = model(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
        logits = head(ids[:, 1:], hidden, None, torch.arange(1, len(tokens))[None], None)[1]
        assert drafts[:1] == [logits[0, 0, :NUM_VALID].argmax().item()]


def test_what_cannot_speculate_is_refused(bundle, checkpoint, target, tmp_path):
    with pytest.raises(ValueError, match="export with --speculative-tokens"):
        LLM(bundle("llama"), speculate="lookup")
    with pytest.raises(ValueError, match="no multi-token-prediction head"):
        LLM(target, speculate="mtp")
    with pytest.raises(ValueError, match="another tokenizer"):
        LLM(target, speculate=bundle("scripted"))
    with pytest.raises(ValueError, match="must be less than prefill_length, 2"):
        export(checkpoint("llama"), tmp_path / "out", speculative_tokens=2, prefill_length=2)


def test_the_command_reports_acceptance(target, llm):
    flags = ["--prompt", "Hi", "--regex", "(ab){20}", "--seed", "1", "--speculate", "lookup"]
    result = CliRunner().invoke(main, ["generate", "--model", str(target), *flags], catch_exceptions=False)
    assert result.stdout == "ab" * 20 + "\n"
    assert "drafted tokens" in result.stderr

"""Each slot's adapter gives PEFT's log-probabilities, and the same bits whatever else shares its steps."""

import numpy as np
import pytest

from qsample import LLM, QsampleError, SamplingParams
from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.kernels import PLAIN
from qsample.runtime.adapters import find_adapters, fit_adapters
from qsample.runtime.batch import Batch
from qsample.runtime.callers import remote_caller
from qsample.runtime.request import Request
from tests.adapters import SETTINGS, peft_logprobs, requests, save_adapter
from tests.native.test_steps import has
from tests.runtime.test_speculation import drafting

NAMES = [*SETTINGS, None]


def opened(folder, adapters, **settings):
    return LLM(folder, **{"backend": "native", "prefix_cache": False, "threads": 1} | settings, adapters=adapters)


def errors(completions, prompts, checkpoint, folders):
    return [
        np.abs(peft_logprobs(checkpoint, folder, prompt + done.token_ids) - [*done.prompt_logprobs[1:], *done.logprobs])
        for done, prompt, folder in zip(completions, prompts, folders, strict=True)
    ]


@pytest.fixture(scope="module")
def adapted(bundle, adapters):
    return opened(bundle("llama"), adapters)


def test_four_adapters_and_the_base_in_one_batch_give_pefts_log_probabilities(adapted, adapters, checkpoint):
    prompts, params = requests(NAMES)
    found = adapted.generate(prompts, params)
    assert max(each.max() for each in errors(found, prompts, checkpoint("llama"), map(adapters.get, NAMES))) < 1e-3
    assert min(each.max() for each in errors(found[:4], prompts[:4], checkpoint("llama"), [None] * 4)) > 0.1


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}], ids=["float32", "int8"])
def test_they_give_the_bits_that_they_give_alone(bundle, adapters, monkeypatch, options):
    folder, names = bundle("llama", **options), [*NAMES, "all", "tables", None, "all"]
    prompts, params = requests(names, lengths=(70, 3, 21, 18))
    alone = {name: opened(folder, name and {name: adapters[name]}, slots=1) for name in NAMES}
    expected = [alone[own.adapter].generate(prompt, own)[0] for prompt, own in zip(prompts, params, strict=True)]
    for name in (name for name in (PLAIN, "avx2", "avx512bw", "avx512", "neon") if has(monkeypatch, name)):
        assert opened(folder, adapters, slots=7, threads=2).generate(prompts, params) == expected, name


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "int8"}], ids=["float16", "int8"])
def test_a_rounded_base_is_as_near_to_peft_with_an_adapter_as_without(bundle, adapters, checkpoint, options):
    names = ["all", "tables", None]
    prompts, params = requests(names, lengths=[60])
    found = opened(bundle("llama", **options), adapters).generate(prompts, params)
    *with_one, without = (each.mean() for each in errors(found, prompts, checkpoint("llama"), map(adapters.get, names)))
    assert max(with_one) < 2 * without


# Conv1D; modules that are fused already; outputs that end inside a group; a tower, and a table that is scaled.
@pytest.mark.parametrize("family", ["gpt2", "phi3", "llama-dynamic-rope", "gemma3-multimodal"])
def test_other_families(bundle, checkpoint, tmp_path, family):
    settings = {"target_modules": ["embed_tokens", "q_proj", "up_proj"]} if "multimodal" in family else {}
    folder = save_adapter(checkpoint(family), tmp_path, r=6, **settings)
    prompts, params = requests(["own"])
    found = opened(bundle(family), {"own": folder}).generate(prompts, params)
    assert errors(found, prompts, checkpoint(family), [folder])[0].max() < 1e-3


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_a_prefix_is_reused_only_with_the_same_adapter(bundle, adapters, adapted, is_anonymous):
    names, runner = ["all", None, "qv", "all", None], opened(bundle("llama"), adapters, prefix_cache=True)._runner
    (prompt, *_), params = requests(names, lengths=[70])
    wanted = adapted.generate([prompt] * len(names), params)
    assert opened(bundle("llama"), adapters, prefix_cache=True).generate([prompt] * len(names), params) == wanted
    for own, done, is_reused in zip(params, wanted, [False, False, False, True, True], strict=True):
        with runner.running(runner.jobs(prompt, own, remote_caller(None, None, not is_anonymous))) as (job,):
            assert job.result.result() == done and bool(job.request.reused) == is_reused


@pytest.mark.parametrize("settings", [{"num_beams": 3, "n": 2}, {"n": 3}], ids=["beams", "samples"])
def test_beams_and_samples_keep_their_adapter(bundle, adapters, adapted, settings):
    prompts, params = requests(["qv", "all", None], lengths=[40], prompt_logprobs=None, **settings)
    found = opened(bundle("llama"), adapters, prefix_cache=True).generate(prompts, params)
    for at, done in enumerate(found):
        own = SamplingParams(adapter=params[at // settings["n"]].adapter, prompt_logprobs=0, max_tokens=1)
        (scored,) = adapted.generate(prompts[at // settings["n"]] + done.token_ids, own)
        assert scored.prompt_logprobs[40:] == done.logprobs


@pytest.mark.parametrize("drafter", ["lookup", "a model", "mtp"])
def test_drafts_change_no_bit(bundle, checkpoint, adapters, tmp_path, drafter):
    folder = bundle("deepseek3", speculative_tokens=3) if drafter == "mtp" else bundle("llama", speculative_tokens=4)
    if drafter == "mtp":
        adapters = {"qv": save_adapter(checkpoint("deepseek3"), tmp_path, target_modules=["kv_b_proj", "q_a_proj"])}
    prompts, params = requests(["qv", None, "qv"], lengths=[5], max_tokens=20, prompt_logprobs=None, temperature=0)
    prompts = [prompt * 3 for prompt in prompts]
    llm = opened(folder, adapters, speculate=bundle("llama") if drafter == "a model" else drafter)
    found = drafting(llm).generate(prompts, params)
    assert found == opened(folder, adapters).generate(prompts, params)
    assert found[0].drafted + found[2].drafted > 0


def test_a_request_that_is_computed_again_keeps_its_adapter(bundle, adapters, adapted, monkeypatch):
    losses, lose_cache = [], Request.lose_cache
    monkeypatch.setattr(Request, "lose_cache", lambda each: (losses.append(each.params.adapter), lose_cache(each)))
    prompts, params = requests([None, "all", "tables", "qv"], lengths=[250], max_tokens=12, prompt_logprobs=None)
    found = opened(bundle("llama"), adapters, kv_cache_memory=1).generate(prompts, params)
    assert any(losses)
    assert found == adapted.generate(prompts, params)


@pytest.mark.parametrize(
    ("tensor", "change", "reason"),
    [
        ("a", lambda x: x[:, 16:], "axis 1 of lora_a must be 64"),
        ("b", lambda x: x.astype(np.float16), "lora_b has the wrong type"),
        ("b", lambda x: x[1:], "lora_bands is out of range"),
        ("scales", lambda x: x[1:], "axis 0 of lora_scales must be 48"),
        ("bands", lambda x: x[1:], "axis 0 of lora_bands must be 8"),
        ("bands", lambda x: x + np.int32([1, 0, 0]), "lora_bands is out of range"),
        ("bands", lambda x: x - np.int32([0, 0, 1]), "lora_bands is out of range"),
    ],
)
def test_the_kernels_check_an_update(bundle, adapters, tensor, change, reason):
    base = Bundle(bundle("llama"))
    at, lora = min(fit_adapters(find_adapters({"all": adapters["all"]}, "native"), base)["all"].items())
    damaged = lora._replace(**{tensor: change(getattr(lora, tensor)).copy()})
    with pytest.raises(QsampleError, match=reason):
        Batch("native", base, Setup(1, 1, adapters={"all": {at: damaged}}))


@pytest.mark.parametrize("index", [-2, 1])
def test_the_kernels_check_a_slots_adapter(bundle, adapters, index):
    base = Bundle(bundle("llama"))
    batch = Batch(
        "native", base, Setup(1, 1, adapters=fit_adapters(find_adapters({"qv": adapters["qv"]}, "native"), base))
    )
    batch.admit(0, Request([], 1, SamplingParams(adapter="qv"), 0, frozenset(), 0))
    batch.arrays["adapter"][0] = index
    with pytest.raises(QsampleError, match="adapter is out of range"):
        batch.run(range(1), [[5]])

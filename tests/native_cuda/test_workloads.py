"""The CPU's workloads and properties: batching, pages, prefixes, drafts, masks and beams change no bit here either."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams
from qsample.bundle import Bundle
from qsample.cli import main
from qsample.runtime.runner import Runner
from qsample.verify.checks import verify
from tests.backends import workload
from tests.checkpoints import PIECES
from tests.native import test_pages
from tests.processors import cases, test_models
from tests.runtime import test_prefixes, test_turns
from tests.runtime.test_speculation import drafting, requests

pytestmark = pytest.mark.usefixtures("gpu")
CUDA = "native-cuda"


def test_the_workload_of_every_back_end(bundle):
    assert workload.generate(bundle("llama"), CUDA) == workload.generate(bundle("llama"), "native")


@pytest.mark.parametrize("model", test_pages.MODELS)
def test_admissions_cancellations_and_forks_in_a_small_pool(bundle, monkeypatch, model):
    test_pages.check_a_small_pool(bundle, monkeypatch, model, 1, CUDA, mebibytes=4)


def test_overlapping_prompts(bundle):
    llm, uncached = LLM(bundle("llama"), backend=CUDA), LLM(bundle("llama"), backend="native", prefix_cache=False)

    @settings(max_examples=8)
    @given(test_prefixes.OVERLAPS)
    def check(calls):
        test_prefixes.check_overlapping_prompts(llm, uncached, calls)

    check()


def test_callers_who_take_turns(bundle):
    runners = [Runner(bundle("llama"), backend=backend, slots=test_turns.SLOTS) for backend in (CUDA, "native")]

    @settings(max_examples=6)
    @given(test_turns.CALLS)
    def check(calls):
        test_turns.check_callers(*runners, calls)

    check()


@pytest.mark.parametrize("drafter", ["lookup", "a model", "mtp"])
def test_drafts_with_masks_bans_and_beams(bundle, drafter):
    folder = bundle("deepseek3", speculative_tokens=3) if drafter == "mtp" else bundle("llama", speculative_tokens=4)
    prompts, params = requests(16, 40)
    params = [replace(each, max_tokens=min(each.max_tokens, 12)) for each in params]
    speculate = bundle("llama", quantize="int8") if drafter == "a model" else drafter
    found = drafting(LLM(folder, backend=CUDA, slots=4, speculate=speculate)).generate(prompts, params)
    assert found == LLM(folder, backend="native").generate(prompts, params)
    assert 0 < sum(done.accepted for done in found) < sum(done.drafted for done in found)


@pytest.mark.parametrize("speculate", [None, "lookup"])
def test_the_built_in_processors_with_drafts_prefixes_and_steps_ahead(bundle, speculate):
    folder = bundle("llama", speculative_tokens=4)
    prompts, params = test_models.requests(cases.KINDS[name] for name in ("window", "dry with breakers", "all", "dry"))
    llm = LLM(folder, backend=CUDA, slots=2, speculate=speculate)
    found = (drafting(llm) if speculate else llm).generate(prompts, params)
    assert found == LLM(folder, backend="native", prefix_cache=False).generate(prompts, params)
    assert not speculate or sum(done.accepted for done in found) > 0


def test_a_users_processor_is_left_to_the_back_ends_that_can_run_it(sampler_bundle):
    folder = sampler_bundle(cases.VOCAB, processors=cases.EVERYTHING, return_probs=True)
    with pytest.raises(QsampleError, match=r"cannot run the processor Watermark\. native and onnxruntime can"):
        LogitsSampler(folder, backend=CUDA)
    with pytest.warns(UserWarning, match="running on the CPU"):
        assert cases.tokens(folder, "auto", cases.mixed()) == cases.tokens(folder, "native", cases.mixed())


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_turn_that_stops_while_the_next_step_is_queued_leaves_a_cache_to_go_on_from(bundle, family):
    llm, on_cpu = (LLM(bundle(family), backend=backend, slots=2) for backend in (CUDA, "native"))
    prompt, params = test_pages.ids(0, 30), replace(test_prefixes.PENALISED, logprobs=3)
    stop = on_cpu.generate(prompt, params)[0].token_ids[4]
    (first,) = llm.generate(prompt, replace(params, stop_token_ids=[stop]))
    assert (first.finish_reason, len(first.token_ids)) == ("stop", 5)
    fed = test_prefixes.count_fed(llm)
    for turn in (prompt + first.token_ids + [7, 8], prompt + first.token_ids[:-1] + [9]):
        assert llm.generate(turn, params) == on_cpu.generate(turn, params)
    assert fed[0] == 2


def test_a_failed_request_fails_alone_and_does_not_poison_its_slot(bundle):
    llm, poison = LLM(bundle("scripted"), backend=CUDA, slots=2), PIECES.index("C")
    failed, beside, after = llm.generate([[4, 4, 4, poison], [7], [4]], SamplingParams(max_tokens=3))
    assert (failed.finish_reason, beside.token_ids, after.token_ids) == ("error", [10, 11, 12], [5, 9])
    # This one stops at the token whose embedding is NaN, which has been fed by then.
    stem = [3] * 40
    assert llm.generate(stem, SamplingParams(logit_bias={poison: 99}, stop_token_ids=[poison]))[0].token_ids == [poison]
    assert llm.generate([*stem, 4])[0].token_ids == [5, 9]


def test_verify_passes(bundle):
    report = verify(Bundle(bundle("qwen3")), backend=CUDA, tokens=32)
    assert report.passed, report.as_table()


def test_a_dataset_has_the_cpus_rows(bundle, tmp_path):
    import pyarrow.parquet

    def rows(backend):
        (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in "abcde"))
        command = f"dataset --model {bundle('llama')} --backend {backend} --input {tmp_path}/prompts.jsonl --slots 3"
        result = CliRunner().invoke(main, f"{command} --seed 0 --max-tokens 4 -o {tmp_path / backend}")
        assert result.exit_code == 0, result.output
        return [
            row
            for path in sorted((tmp_path / backend).rglob("*.parquet"))
            for row in pyarrow.parquet.read_table(path).to_pylist()
        ]

    found = rows(CUDA)
    assert len(found) == 5 and found == rows("native")

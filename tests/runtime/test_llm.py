import asyncio
import hashlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import transformers

from qsample import LLM, QsampleError, SamplingParams
from tests.checkpoints import NUM_VALID
from tests.exporter.test_families import eager_logprobs

SETTINGS = [
    {"temperature": 0},
    {},
    {"top_p": 0.8, "temperature": 1.5},
    {"top_k": 20, "repetition_penalty": 1.5},
    {"min_p": 0.05, "presence_penalty": 1, "frequency_penalty": 0.5},
    {"frequency_penalty": -0.3, "logit_bias": {9: 4, 10: 3, 11: -5}},
    {"min_tokens": 3, "stop_token_ids": list(range(100, 160))},
]


def mixed_requests(count=28):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(4, NUM_VALID, rng.choice([1, 2, 9, 10, 40, 257, 600])).tolist() for _ in range(count)]
    return prompts, [
        SamplingParams(seed=i, max_tokens=int(rng.integers(3, 30)), **SETTINGS[i % len(SETTINGS)]) for i in range(count)
    ]


def test_one_slot_eight_slots_and_the_torch_back_end_give_the_same_tokens(bundle, llm):
    requests = mixed_requests()
    expected = LLM(bundle("llama"), slots=1).generate(*requests)
    assert {done.finish_reason for done in expected} == {"stop", "length"}
    assert llm.generate(*requests) == expected
    assert LLM(bundle("llama"), slots=3, backend="torch").generate(*requests) == expected


def test_threads_and_tasks_share_one_engine(llm):
    prompts, params = mixed_requests(12)
    expected = [[done] for done in llm.generate(prompts, params)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(llm.generate, prompts, params)) == expected

    async def together():
        return await asyncio.gather(*map(llm.agenerate, prompts, params))

    assert asyncio.run(together()) == expected


def test_a_fresh_seed_is_reported_and_replays(llm):
    params = SamplingParams(max_tokens=16, ignore_eos=True)
    first, second = llm.generate(["Hi", "Hi"], params)
    assert first.token_ids != second.token_ids
    assert llm.generate("Hi", replace(params, seed=first.seed)) == [first]


def test_n_samples_report_seeds_that_replay_them_and_the_first_has_the_requests(llm):
    params = SamplingParams(max_tokens=8, seed=5)
    start = int(hashlib.sha256(bytes([5, 0, 0, 0, 0, 0, 0, 0])).digest()[::-1].hex()[-13:], 16)  # as the docs have it
    separate = llm.generate(["Hi"] * 3, [replace(params, seed=seed) for seed in (5, start + 1, start + 2)])
    assert llm.generate("Hi", replace(params, n=3)) == separate


def test_neighbouring_seeds_share_no_sample(llm):
    params = [SamplingParams(max_tokens=16, ignore_eos=True, n=4, seed=seed) for seed in (-1, 0, 1, 2)]
    done = llm.generate(["Hi"] * 4, params)
    assert len({each.seed for each in done}) == len({tuple(each.token_ids) for each in done}) == 16


def test_rows_past_the_tokenizer_are_never_sampled(llm):
    params = SamplingParams(temperature=100, n=8, max_tokens=100, ignore_eos=True, logit_bias={NUM_VALID: 1000})
    assert max(token for done in llm.generate("a", params) for token in done.token_ids) < NUM_VALID


def test_log_probabilities_are_the_models_own(checkpoint, llm):
    params = SamplingParams(seed=1, max_tokens=6, temperature=2, repetition_penalty=2, ignore_eos=True)
    plain, bare, top = llm.generate([[5, 6]] * 3, [params, replace(params, logprobs=0), replace(params, logprobs=3)])
    assert plain.logprobs is plain.top_logprobs is bare.top_logprobs is None
    expected = eager_logprobs(checkpoint("llama"), [[5, 6, *plain.token_ids]])[0, 1:-1]
    np.testing.assert_allclose(bare.logprobs, expected[range(6), plain.token_ids], atol=1e-4)
    assert [list(row) for row in top.top_logprobs] == np.argsort(-expected[:, :NUM_VALID])[:, :3].tolist()


def test_output_ends_at_the_context_and_an_empty_prompt_starts_from_bos(llm):
    (done,) = llm.generate([[5] * 637], SamplingParams(ignore_eos=True, max_tokens=50))
    assert (len(done.token_ids), done.finish_reason) == (3, "length")
    text, ids, bos = llm.generate(["", [], [2]], SamplingParams(seed=1, max_tokens=8))
    assert text == ids == bos


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[1], [320]], None, r"prompts\[1\]: token id 320 .* outside the vocabulary"),
        ([[-1]], None, "token id -1"),
        ([[1.5]], None, "must be an integer"),
        ([None], None, "must be a list"),
        ([[5] * 640], None, "640 tokens.*context of 640"),
        ("\ud800", None, "not valid Unicode"),
        ("a", SamplingParams(logit_bias={999: 1}), "999 in logit_bias"),
        ("a", SamplingParams(stop_token_ids=[999]), "999 in stop_token_ids"),
        ("a", SamplingParams(min_tokens=640), "min_tokens"),
        (["a", "b"], [SamplingParams()], "1 for 2 prompts"),
        ("a", {"top_p": 1}, "must be a SamplingParams"),
    ],
)
def test_a_bad_request_is_refused(llm, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)


def test_too_many_slots_says_how_many_fit(bundle, monkeypatch):
    monkeypatch.setattr("qsample.backends.host.free_memory", lambda: 9_700_000)
    with pytest.raises(QsampleError, match="9 slots would fit"):
        LLM(bundle("llama"), backend="onnxruntime", slots=10)
    assert LLM(bundle("llama"), backend="onnxruntime", slots=9).generate("a", SamplingParams(max_tokens=1))


class Gate:
    """Lets the engine take a step only when the test says so."""

    def __init__(self, llm):
        engine, self.permits = llm._runner.worker.engine, threading.Semaphore(0)
        step = engine.step
        engine.step = lambda notify: self.permits.acquire() and step(notify)


def test_closing_a_stream_frees_its_slot(bundle):
    llm = LLM(bundle("scripted"), slots=1)
    gate = Gate(llm)
    with llm.stream([3]) as stream:
        gate.permits.release()
        assert next(stream) == "z"
    gate.permits.release(100)
    assert stream.completion.finish_reason == "cancelled"
    assert len(stream.completion.token_ids) <= 2
    assert llm.generate([4])[0].token_ids == [5, 9]


def test_cancelling_a_task_frees_its_slots(bundle):
    llm = LLM(bundle("scripted"), slots=1)
    gate = Gate(llm)

    async def main():
        task = asyncio.create_task(llm.agenerate([[3]] * 5))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        gate.permits.release(10)  # far too few for the cancelled requests to run to their end
        return await asyncio.wait_for(llm.agenerate([4]), 30)

    assert asyncio.run(main())[0].token_ids == [5, 9]


def test_a_back_end_failure_reaches_the_caller_and_the_engine_recovers(bundle, monkeypatch):
    llm = LLM(bundle("scripted"))
    with monkeypatch.context() as patch:
        patch.setattr(llm._runner.worker.engine.batch, "run", lambda *_, **__: 1 / 0)
        with pytest.raises(QsampleError, match="the back end failed"):
            llm.generate([4])
    assert llm.generate([4])[0].token_ids == [5, 9]


def test_chat_encodes_as_transformers_does(checkpoint, llm):
    messages = [{"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": "héllo"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    params = SamplingParams(seed=1, max_tokens=5)
    assert llm.chat_prompt(messages) == ids
    assert llm.chat([messages, messages], params) == llm.chat(messages, params) * 2 == llm.generate([ids, ids], params)


def test_a_special_token_in_a_message_stays_text(checkpoint, llm):
    ids = llm.chat_prompt([{"role": "user", "content": "a<eos><turn>b"}])
    assert [token for token in ids if token < 4] == [2, 3, 1, 3]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("llama"))
    assert tokenizer.decode(ids) == "<bos><turn>user\na<eos><turn>b<eos><turn>assistant\n"


def test_generating_imports_neither_torch_nor_transformers(bundle):
    script = (
        "import sys, qsample; llm = qsample.LLM(sys.argv[1]); llm.chat([{'role': 'user', 'content': 'Hi'}]);"
        "left_open = llm.stream('a'); print({'torch', 'transformers', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, bundle("llama")], text=True) == "set()\n"

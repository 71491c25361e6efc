"""One request harms no other."""

import asyncio
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qsample import LLM, QsampleError, SamplingParams
from qsample.bundle.layout import Layout
from qsample.runtime import prefixes
from qsample.runtime.bans import Bans, History
from qsample.runtime.request import Request
from qsample.text.tokenizer import Tokenizer
from tests.checkpoints import PIECES
from tests.runtime.test_prefixes import count_fed, prompt

BRIEF = SamplingParams(seed=1, max_tokens=3, ignore_eos=True)
NAN = PIECES.index("C")


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: (calls.append(threading.current_thread()), real(*given))[1])
    return calls


def test_a_huge_prompt_is_refused_before_it_is_tokenized(llm, monkeypatch):
    encoded = [calls_of(monkeypatch, Tokenizer, name) for name in ("encode", "encode_plain")]
    huge = "word " * 200_000
    for call in (lambda: asyncio.run(llm.agenerate(huge)), lambda: llm.chat([{"role": "user", "content": huge}])):
        with pytest.raises(QsampleError, match="over 20480 characters") as caught:
            call()
        assert caught.value.code == "context_length_exceeded"
    assert encoded == [[], []]


def test_agenerate_prepares_off_the_event_loop(llm, monkeypatch):
    threads = calls_of(monkeypatch, Tokenizer, "encode")
    asyncio.run(llm.agenerate("Hi", BRIEF))
    assert len(threads) == 1 and threads != [threading.current_thread()]


def test_bad_words_are_tokenized_once_a_call_and_have_a_limit(llm, monkeypatch):
    calls = calls_of(monkeypatch, Tokenizer, "encode_each")
    assert len(llm.generate(["a"] * 128, replace(BRIEF, bad_words=[f"word{i}" for i in range(4096)]))) == 128
    assert len(calls) == 1
    with pytest.raises(QsampleError, match="bad_words may hold"):
        SamplingParams(bad_words=["a" * 1000] * 200)


@pytest.mark.parametrize(("backend", "runs"), [("onnxruntime", [256, 3, 256, 118]), ("native", [256, 3 + 253, 121, 1])])
def test_a_short_prompt_waits_for_one_chunk_of_a_long_one(bundle, backend, runs):
    llm = LLM(bundle("llama"), backend=backend, slots=4)
    runner, fed = llm._runner, count_fed(llm)
    batch, late = runner.worker.engine.batch, runner.jobs([5, 6, 7], replace(BRIEF, max_tokens=1))
    run = batch.run
    batch.run = lambda *given, **named: (fed or runner.worker.submit(late), run(*given, **named))[1]
    llm.generate(prompt(0, 630), BRIEF)
    assert fed[:4] == runs


@pytest.mark.parametrize("backend", ["onnxruntime", "native", pytest.param("openvino", marks=pytest.mark.openvino)])
def test_padding_holds_nothing_of_an_earlier_request(bundle, backend):
    llm = LLM(
        bundle("scripted", target="portable") if backend == "onnxruntime" else bundle("scripted"),
        backend=backend,
        slots=2,
    )
    assert [done.finish_reason for done in llm.generate([[5] * 9 + [NAN], [7] * 10], BRIEF)] == ["error", "length"]
    assert [done.finish_reason for done in llm.generate([[6] * 9, [7] * 10], BRIEF)] == ["length", "length"]


def test_a_prompt_that_is_cancelled_midway_leaves_no_nan(bundle):
    llm = LLM(bundle("scripted", target="portable"), slots=1)
    worker, jobs = llm._runner.worker, llm._runner.jobs([5] * 6 + [NAN] * 30, BRIEF)
    engine = worker.engine
    engine._scheduler.runs = lambda: [(range(1), [8])] if engine._scheduler.live else []
    worker.on_step = lambda: worker.cancel(jobs)
    worker.submit(jobs)
    assert jobs[0].result.result().finish_reason == "cancelled"
    del engine._scheduler.runs
    assert llm.generate([6], BRIEF)[0].finish_reason == "length"


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("error", [SystemExit(), KeyboardInterrupt(), MemoryError()], ids=repr)
def test_anything_that_a_step_raises_fails_its_requests_and_no_later_one(llm, monkeypatch, error):
    expected = llm.generate("Hi", BRIEF)
    with monkeypatch.context() as patch:
        patch.setattr(llm._runner.worker.engine.batch, "run", raising(error))
        with pytest.raises(QsampleError, match="the back end failed"):
            llm.generate("Hi", BRIEF)
    assert llm.generate("Hi", BRIEF) == expected


def test_a_callback_that_raises_fails_its_own_job(llm):
    params = SamplingParams(seed=1, regex="[a-z]{9}")
    jobs = [job for _ in range(3) for job in llm._runner.jobs("Hi", params)]
    jobs[0].on_text = raising(RuntimeError("mine"))
    jobs[1].result.add_done_callback(raising(SystemExit()))
    with llm._runner.running(jobs):
        with pytest.raises(QsampleError, match="mine"):
            jobs[0].result.result()
        assert [job.result.result() for job in jobs[1:]] == llm.generate(["Hi"] * 2, params)


FORKS = """
import os, sys, threading
from qsample import LLM, QsampleError, SamplingParams

llm, params = LLM(sys.argv[1], threads=1), SamplingParams(seed=1, max_tokens=3, ignore_eos=True)
chat = [{"role": "user", "content": "Hi"}]

def in_a_child(*calls):
    if os.fork() == 0:
        for call in calls:
            try:
                print(call() == expected, flush=True)
            except QsampleError as error:
                print(str(error)[:23], flush=True)
        os._exit(0)
    os.wait()

expected, worker = llm.chat(chat, params), llm._runner.worker
while thread := worker._thread:
    thread.join()
in_a_child(lambda: llm.chat(chat, params))
entered, may_go_on = threading.Event(), threading.Event()
worker.on_step = lambda: (entered.set(), may_go_on.wait())
stream = llm.stream(llm.chat_prompt(chat), params)
entered.wait()
in_a_child(lambda: llm.chat(chat, params), lambda: list(stream))
may_go_on.set()
print("".join(stream) == expected[0].text)
"""


def test_a_fork_works_when_idle_and_gets_an_error_in_mid_request(bundle):
    output = subprocess.check_output([sys.executable, "-c", FORKS, bundle("llama")], text=True, timeout=120)
    assert output.splitlines() == ["True", *["this process was forked"] * 2, "True"]


@given(st.lists(st.lists(st.integers(0, 3), max_size=12), max_size=4), st.integers(0, 4))
def test_bans_that_follow_a_sequence_are_those_of_reading_it_whole(sequences, ngram):
    words = [[0, 1], [2, 0, 3], [1, 1, 2, 2]]
    history = History(Bans([4], words, ngram, (), 6))
    for tokens in sequences:
        history.truncate(prefixes.common_length(history.tokens, tokens, len(tokens)))
        history.extend(tokens[len(history.tokens) :])
        runs = [tokens[at : at + ngram] for at in range(len(tokens) - ngram + 1)] if ngram else []
        banned = {last for *start, last in words + runs if not start or tokens[-len(start) :] == start}
        assert set(np.flatnonzero(~history.allowed())) == banned | {4}


class Counting(list):
    """Counts the entries that are read."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        Counting.reads += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self):
        Counting.reads += len(self)
        return super().__iter__()


def reads_of(work, *sizes):
    counts = []
    for size in sizes:
        Counting.reads = 0
        work(size)
        counts.append(Counting.reads / size)
    return counts


def test_the_host_reads_each_token_a_fixed_number_of_times(llm):
    def generate(length):
        values = {"no_repeat_ngram_size": 3, "bad_words": ["ab"], "stop": ["never"], "max_tokens": length}
        (job,) = llm._runner.jobs([5], replace(BRIEF, **values))
        job.request.tokens = Counting(job.request.tokens)
        with llm._runner.running([job]):
            assert job.result.result().finish_reason == "length"

    short, long = reads_of(generate, 60, 600)
    assert long < 1.2 * short


@pytest.mark.parametrize("common", [0, 40])
def test_finding_a_prefix_costs_the_same_among_any_number_of_slots(common):
    def admit(slots):
        held = prefixes.Prefixes(slots, True, Layout(()))
        for slot in range(slots):
            request = Request(
                Counting(prompt(0, common) + prompt(slot + 1, 30)), common + 30, BRIEF, 0, frozenset(), 99
            )
            assert held.best(request, slot).length >= (common if slot else 0)
            held.hold(slot, request)
            assert held.leader(request) is None or common
            request.fed = request.prompt_length

    few, many = reads_of(admit, 64, 1024)
    assert many < 1.2 * few

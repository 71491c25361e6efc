"""Callers take turns at the slots, and a request that gives its slot up ends as if it had not."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsample import SamplingParams
from qsample.runtime.callers import Caller
from qsample.runtime.runner import Runner
from tests.runtime.test_prefixes import PENALISED, prompt
from tests.server.process import DEADLINE

SLOTS = 4
SHORT = SamplingParams(seed=0, max_tokens=2, ignore_eos=True)
LONG = replace(PENALISED, max_tokens=30, n=SLOTS)
BEAMS = SamplingParams(seed=0, num_beams=SLOTS, max_tokens=20, ignore_eos=True)


def run_calls(runner, calls):
    """Each call is (step, prompt, params), and comes at that step. Gives its jobs, and the step at which it ended."""
    jobs = [runner.jobs(ids, params, Caller()) for _, ids, params in calls]
    due, ended, steps = dict(enumerate(step for step, *_ in calls)), {}, 0

    def submit_due():
        nonlocal steps
        is_idle = all(job.result.done() for index, own in enumerate(jobs) if index not in due for job in own)
        steps = min(due.values()) if is_idle and due else steps
        ended.update((i, steps) for i, own in enumerate(jobs) if i not in ended and all(j.result.done() for j in own))
        arriving = [index for index, step in due.items() if step <= steps]
        for index in arriving:
            del due[index]
        steps += 1
        if arriving:
            runner.worker.submit([job for index in arriving for job in jobs[index]])

    runner.worker.on_step = submit_due
    submit_due()
    for job in (job for own in jobs for job in own):
        job.result.result(DEADLINE)
    while thread := runner.worker._thread:
        thread.join()
    return jobs, ended


def completions(jobs):
    return [job.result.result() for job in jobs]


def alone(runner, ids, params):
    return completions(run_calls(runner, [(0, ids, params)])[0][0])


@pytest.fixture(scope="module")
def runner(bundle):
    return Runner(bundle("llama"), slots=SLOTS)


@pytest.mark.parametrize("long", [replace(LONG, n=128, max_tokens=12), BEAMS], ids=["n", "beams"])
def test_a_short_request_does_not_wait_for_a_caller_who_holds_every_slot(runner, long):
    _, ended = run_calls(runner, [(0, prompt(0, 8), long), (3, [5, 6], SHORT)])
    assert ended[1] <= 3 + 2 < ended[0]


def test_short_requests_pass_a_search_that_waits_for_a_long_one(runner):
    steps = range(4, 44, 4)
    long = replace(SHORT, max_tokens=100)
    _, ended = run_calls(runner, [(0, [5], long), (1, [6], BEAMS), *((step, [7], SHORT) for step in steps)])
    assert all(ended[index] <= step + 2 for index, step in enumerate(steps, 2))


def test_a_search_ends_while_short_requests_keep_coming(runner):
    _, ended = run_calls(
        runner, [(0, [6], replace(BEAMS, max_tokens=5)), *((step, [7], SHORT) for step in range(1, 100))]
    )
    assert ended[0] < 99


def test_a_free_slot_goes_to_the_caller_who_has_fewest(runner):
    _, ended = run_calls(runner, [(0, [5], replace(SHORT, n=128)), (1, [6], replace(SHORT, n=8))])
    assert ended[1] <= 1 + 8 // (SLOTS // 2) * 2 + 1 < 64 < ended[0]


@pytest.mark.parametrize(
    ("name", "options", "speculate", "params"),
    [
        ("llama", {}, None, replace(LONG, logprobs=2, prompt_logprobs=2)),
        ("llama", {}, None, SamplingParams(seed=0, n=SLOTS, regex="[a-z]{25}", no_repeat_ngram_size=3)),
        ("llama", {}, None, replace(BEAMS, n=2)),
        ("lfm2", {}, None, LONG),
        ("deepseek3", {"speculative_tokens": 3}, "mtp", LONG),
    ],
    ids=["scores", "constraints", "beams", "hybrid", "mtp"],
)
def test_a_request_that_gives_up_its_slot_ends_the_same(bundle, name, options, speculate, params):
    runner = Runner(bundle(name, **options), slots=SLOTS, speculate=speculate)
    ids = prompt(0, 20 if speculate else 300)  # more than a chunk, where the context allows
    interruptions = [(step, [5, 6], SHORT) for step in (1, 1, 1, 6, 6, 6, 11, 11, 11)]
    (jobs, *_), _ = run_calls(runner, [(0, ids, params), *interruptions])
    requests = jobs[0].search.beams if jobs[0].search else [job.request for job in jobs]
    assert any(request.evicted_at > len(ids) for request in requests)
    assert completions(jobs) == alone(runner, ids, params)


KINDS = [
    SHORT,
    replace(LONG, max_tokens=6, n=5, prompt_logprobs=1),
    *(replace(BEAMS, max_tokens=5, num_beams=count) for count in (2, 3, 4)),
]
CALLS = st.lists(
    st.tuples(st.integers(0, 8), st.sampled_from([2, 40, 300]), st.sampled_from(KINDS)), min_size=2, max_size=7
)


@settings(max_examples=25)
@given(CALLS)
def test_any_callers_all_end_with_what_they_get_alone(runner, calls):
    check_callers(runner, runner, calls)


def check_callers(runner, reference, calls):
    calls = [(step, prompt(0, length), params) for step, length, params in calls]
    together = list(map(completions, run_calls(runner, calls)[0]))
    assert together == [alone(reference, ids, params) for _, ids, params in calls]

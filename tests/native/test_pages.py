"""A program's paged cache: whatever happens to the pool, each request gets the bits that it gets alone."""

from dataclasses import replace

import numpy as np
import pytest

from qsample import LLM, QsampleError, SamplingParams
from qsample.backends.pages import KEPT_BEHIND, pages_in
from qsample.kernels import SEGMENT
from qsample.runtime.callers import Caller
from qsample.runtime.request import Request
from qsample.runtime.runner import Runner
from qsample.signature import MAX_CHUNK
from tests.checkpoints import NUM_VALID
from tests.runtime.test_speculation import drafting

SLOTS = 5
PENALISED = SamplingParams(logprobs=2, ignore_eos=True, repetition_penalty=1.3, frequency_penalty=0.4, top_k=30)
KINDS = [
    PENALISED,
    replace(PENALISED, n=3),
    replace(PENALISED, n=2, prompt_logprobs=1),
    replace(PENALISED, no_repeat_ngram_size=2),
    SamplingParams(num_beams=3, n=2, logprobs=1, ignore_eos=True),
]
# A model, its export's options, the type of its cache, and the longest prompt. Each has a pool of 1 MiB.
MODELS = {
    "full attention": ("llama", {}, "float32", 430),
    "a window and drafts": ("long-qwen2", {"speculative_tokens": 3}, "float32", 1900),
    "shared keys in float16": ("long-gemma4", {}, "float16", 1900),
    "chunks in int8": ("long-llama4", {}, "int8", 1900),
    "a hybrid": ("lfm2", {"max_context": 640}, "float32", 430),
}


def ids(seed, length):
    return np.random.default_rng(seed).integers(4, NUM_VALID, length).tolist()


class Driver:
    """Takes a worker's steps on this thread, so that a seed decides everything that happens."""

    def __init__(self, runner):
        self.runner, self.worker = runner, runner.worker
        self.pool = runner.worker.engine.batch.backend.pool

    def step(self, arrived=(), cancelled=()):
        self.worker._jobs.update((job.request, job) for job in arrived)
        self.worker._step(list(arrived), list(cancelled))

    def finish(self, jobs):
        self.step(jobs)
        while self.worker._jobs:
            self.step()
        return [job.result.result(0) for job in jobs]

    def pages(self):
        """How many pages of each group are in use, counted from the tables."""
        return [len(set(pages_in(table))) for table in self.pool.tables]


def calls_of(random, longest):
    """Prompts that share their beginnings, which end in the middle of pages and at their edges.

    The first two have no pages in common, and are about to outgrow the pool between them.
    """
    for number in range(2):
        yield (
            0,
            ids(50 + number, (longest + SEGMENT) // (2 * SEGMENT) * SEGMENT - 2),
            replace(PENALISED, seed=7, max_tokens=30),
        )
    for number in range(12):
        shared = ids(random.integers(2), random.choice([0, 40, 100, SEGMENT, 300, longest - 50]))
        prompt = shared + ids(100 + number, random.choice([1, 9, 50]))
        kind = KINDS[random.integers(len(KINDS))]
        count = random.integers(2, 9 if kind.num_beams > 1 else 70)
        yield int(random.integers(40)), prompt, replace(kind, seed=number, max_tokens=int(count))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", MODELS)
def test_admissions_cancellations_and_forks_in_a_small_pool_change_no_bit(bundle, monkeypatch, model, seed):
    check_a_small_pool(bundle, monkeypatch, model, seed, "native")


def check_a_small_pool(bundle, monkeypatch, model, seed, backend, mebibytes=1):
    name, options, cache_type, longest = MODELS[model]
    folder, random, keeps_prefixes = bundle(name, **options), np.random.default_rng(seed), seed > 0
    llm = LLM(
        folder,
        backend=backend,
        slots=SLOTS,
        threads=2,
        prefix_cache=keeps_prefixes,
        speculate="lookup" if options.get("speculative_tokens") else None,
        kv_cache=cache_type,
        kv_cache_memory=mebibytes,
    )
    crowded = Driver((drafting(llm, lengths=(3, 1, 2)) if options.get("speculative_tokens") else llm)._runner)
    crowded.pool.budget = sum(g.most_pages(longest + 80) * g.page_bytes for g in crowded.pool.groups)  # one fits
    losses, lose_cache = [], Request.lose_cache
    monkeypatch.setattr(Request, "lose_cache", lambda request: (losses.append(request.fed), lose_cache(request)))

    calls = [(step, crowded.runner.jobs(*call, Caller()), call) for step, *call in calls_of(random, longest)]
    for step in range(100_000):
        running = list(crowded.worker._jobs.values())
        cancelled = [running[random.integers(len(running))]] if running and step < 90 and step % 15 == 7 else []
        crowded.step([job for due, jobs, _ in calls if due == step for job in jobs], cancelled)
        in_use = sum(
            count * group.page_bytes for count, group in zip(crowded.pages(), crowded.pool.groups, strict=True)
        )
        assert in_use == crowded.pool.used <= crowded.pool.budget
        if step >= 40 and not crowded.worker._jobs:
            break

    alone = Driver(Runner(folder, backend="native", slots=3, threads=1, prefix_cache=False, kv_cache=cache_type))
    reasons = set()
    for _, jobs, call in calls:
        for job, expected in zip(jobs, alone.finish(alone.runner.jobs(*call)), strict=True):
            found = job.result.result(0)
            reasons.add(found.finish_reason)
            if found.finish_reason == "cancelled":
                count = len(found.token_ids)
                assert (found.token_ids, found.logprobs) == (expected.token_ids[:count], expected.logprobs[:count])
            else:
                assert found == expected
    assert reasons == {"length", "cancelled"}
    assert any(losses)
    if keeps_prefixes:
        crowded.worker.engine.forget_caches()
    assert (crowded.pool.used, sum(crowded.pages())) == (0, 0)


def test_samples_and_beams_share_their_prompts_pages(bundle):
    driver = Driver(Runner(bundle("llama"), slots=16))
    for seed, params in enumerate([SamplingParams(n=16), SamplingParams(num_beams=16)]):
        jobs = driver.runner.jobs(ids(seed, 4 * SEGMENT + 9), replace(params, max_tokens=8, ignore_eos=True))
        most = 0
        driver.worker.engine.forget_caches()
        driver.step(jobs)
        while driver.worker._jobs:
            driver.step()
            most = max(most, *driver.pages())
        assert most == 4 + 16 if params.n > 1 else 4 < most <= 4 + 16


def test_a_window_frees_the_pages_behind_it(bundle):
    driver = Driver(Runner(bundle("long-qwen2"), slots=1))
    driver.finish(driver.runner.jobs(ids(0, 1900), SamplingParams(max_tokens=100, ignore_eos=True)))
    by_window = {group.window: count for group, count in zip(driver.pool.groups, driver.pages(), strict=True)}
    assert by_window[0] == 16
    assert by_window[4] <= (4 + KEPT_BEHIND) // SEGMENT + 2


def test_a_long_prompt_takes_one_chunk_of_each_step_and_every_slot_still_decodes(bundle, monkeypatch):
    driver = Driver(Runner(bundle("long-qwen2"), slots=17))
    decoding = driver.runner.jobs([5, 6], SamplingParams(n=16, max_tokens=50, ignore_eos=True))
    driver.step(decoding)
    batch, runs = driver.worker.engine.batch, []
    run = batch.run
    monkeypatch.setattr(batch, "run", lambda rows, chunks, **rest: runs.append(chunks) or run(rows, chunks, **rest))
    (long,) = arriving = driver.runner.jobs(ids(0, 2000), SamplingParams(max_tokens=1))
    steps = 0
    while not long.result.done():
        driver.step(arriving if not steps else ())
        steps += 1
        assert [job.request.generated for job in decoding] == [1 + steps] * 16
    assert [sum(map(len, chunks)) - 16 for chunks in runs] == [MAX_CHUNK] * 7 + [2000 - 7 * MAX_CHUNK]


def test_what_does_not_fit_alone_is_told_so_and_harms_nobody(bundle):
    llm = LLM(bundle("long-gemma4"), slots=2, kv_cache_memory=1)
    room = llm._runner.worker.engine.longest
    assert SEGMENT <= room < 2048
    with pytest.raises(QsampleError, match=f"the cache has room for {room}. .*--kv-cache-memory"):
        llm.generate(ids(0, room + 1))
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)
    outgrown, short = llm.generate([ids(0, room - 10), [5, 6]], params)
    assert (outgrown.finish_reason, len(outgrown.token_ids)) == ("error", 11)
    assert "--kv-cache-memory" in outgrown.error
    assert [short] == llm.generate([5, 6], params)


def test_a_draft_model_whose_own_pool_is_dry_changes_no_token(bundle):
    prompts, params = [ids(seed, 200) for seed in range(3)], replace(PENALISED, seed=1, max_tokens=20)
    folder = bundle("llama", speculative_tokens=4)
    llm = drafting(LLM(folder, slots=3, speculate=bundle("llama"), kv_cache_memory=1))
    pool = llm._runner.worker.engine.speculation.drafter.batch.backend.pool
    assert pool.budget == 2 * pool.groups[0].page_bytes  # one of the prompts fits, and no two do
    assert llm.generate(prompts, params) == LLM(folder).generate(prompts, params)
    assert llm.generate(prompts[0], params)[0].accepted > 0

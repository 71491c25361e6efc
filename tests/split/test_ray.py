"""A process for each rank, on a real Ray cluster."""

import gc
import json
import os
import time

import openai
import psutil
import pytest
from click.testing import CliRunner

from qsample import LLM, QsampleError, SamplingParams
from qsample.backends import forks
from qsample.backends.split import cluster
from qsample.backends.split.actors import Actors
from qsample.cli import main
from qsample.store.locate import locate
from tests.dataset.test_command import rows, started, wait_for
from tests.runtime.test_forks import lines_of
from tests.runtime.test_speculation import drafting
from tests.server.process import DEADLINE, NAME, official_client, serving
from tests.split.shallow import shallow_smollm2
from tests.split.test_engine import everything

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def ray():
    """The cluster of the tests that run in this process. Ray is told that it has four GPUs, which nothing uses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 4}')
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
        ray = cluster.connect("local")
    yield ray
    ray.shutdown()


def ranks_of(process):
    return [each for each in alive(process.children(recursive=True)) if each.name().startswith("ray::_Remote")]


def alive(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def assert_all_end(processes, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while left := alive(processes):
        assert time.monotonic() < end, left
        time.sleep(0.1)


def test_both_ways_with_speculation_on_loopback_and_then_a_rank_dies(ray, both_ways, llm):
    others = ranks_of(psutil.Process())
    split = drafting(LLM(both_ways, slots=5, speculate="lookup"))
    ranks = [each for each in ranks_of(psutil.Process()) if each not in others]
    assert len(ranks) == 4
    assert [each.token_ids for each in everything(split)] == [each.token_ids for each in everything(llm)]
    sockets = [each for process in psutil.Process().children(recursive=True) for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

    streams = [split.stream([5, seed], SamplingParams(max_tokens=600, ignore_eos=True)) for seed in range(8)]
    next(streams[0])
    ranks[1].kill()
    for stream in streams:
        with pytest.raises(QsampleError, match=r"a rank.* Every rank has been stopped"):
            list(stream)
    assert_all_end(ranks)
    with pytest.raises(QsampleError, match="load the model again"):
        split.generate([5])


def assert_gives_the_whole_bundles_tokens_and_its_ranks_end_with_it(model, whole, **options):
    prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time, " * 70, "Why is the sky blue?"]
    kinds = [{"temperature": 0}, {"temperature": 0.8, "top_k": 50, "repetition_penalty": 1.1}, {"top_p": 0.95}, {}]
    params = [SamplingParams(seed=seed, max_tokens=24, **each) for seed, each in enumerate(kinds)]
    others = ranks_of(psutil.Process())
    split = LLM(locate(model, target="onnxruntime", **options).path, slots=4, threads=1)
    ranks = [each for each in ranks_of(psutil.Process()) if each not in others]
    assert split.generate(prompts, params) == LLM(whole, threads=1).generate(prompts, params)
    del split
    gc.collect()
    assert_all_end(ranks)


def test_smollm2_in_two_stages(ray, smollm2):
    assert_gives_the_whole_bundles_tokens_and_its_ranks_end_with_it("smollm2", smollm2, pipeline_parallel=2)


def test_two_layers_of_smollm2_in_three_shards(ray, shared):
    model = shallow_smollm2(shared)
    whole = locate(model, target="onnxruntime").path
    assert_gives_the_whole_bundles_tokens_and_its_ranks_end_with_it(model, whole, tensor_parallel=3)


def test_each_stages_shards_are_packed_and_see_each_others_gpus_after_their_own(ray):
    earlier = ray.util.placement_group_table()
    actors = Actors(4, 2, "local", uses_gpus=True)
    groups = [each for key, each in ray.util.placement_group_table().items() if key not in earlier]
    assert [[each["strategy"], *each["bundles"].values()] for each in groups] == [["PACK", {"GPU": 1}, {"GPU": 1}]] * 2
    (a,), (b,), (c,), (d,) = (seat.gpus for seat in actors.wait([actors.call(rank, "seat") for rank in range(4)]))
    visible = [each.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for each in actors._actors]
    assert {a, b, c, d} == set("4567") and actors.wait(visible) == [f"{a},{b}", f"{b},{a}", f"{c},{d}", f"{d},{c}"]
    actors.close()


def test_generate_and_dataset_take_it(ray, staged, bundle, tmp_path):
    def run(command, model, *flags):
        line = [command, "--model", model, "--seed", 1, "--max-tokens", 9, *flags]
        done = CliRunner().invoke(main, list(map(str, line)), catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return done.stdout

    for name, model in {"split": staged, "whole": bundle("llama")}.items():
        run("dataset", model, "--total-tokens", 200, "-o", tmp_path / name)
    assert rows(tmp_path / "split") == rows(tmp_path / "whole")
    found = json.loads(run("generate", staged, "--prompt", "Hi", "--json", "--ray", "local"))
    assert found["token_ids"] == LLM(bundle("llama")).generate("Hi", SamplingParams(seed=1, max_tokens=9))[0].token_ids


def test_the_server_answers_then_reports_an_idle_ranks_death_and_leaves_nothing_running(staged, llm):
    with serving(staged) as server:
        ask, client = {"model": NAME, "prompt": "Hi", "seed": 1, "max_tokens": 9}, official_client(server)
        (expected,) = llm.generate("Hi", SamplingParams(seed=1, max_tokens=9))
        assert client.completions.create(**ask).choices[0].text == expected.text
        assert server.http.get("/health").status_code == 200
        process = psutil.Process(server.process.pid)
        started_by_it, (rank, *_) = process.children(recursive=True), ranks_of(process)
        rank.kill()
        assert_all_end([rank])
        assert server.http.get("/health").status_code == 503
        assert client.completions.create(**ask | {"max_tokens": 0}).choices[0].text == ""
        assert server.http.get("/health").status_code == 503
        with pytest.raises(openai.InternalServerError, match="a rank's process died"):
            client.completions.create(**ask)
        server.process.terminate()
        assert server.process.wait(DEADLINE) == 0
        assert_all_end(started_by_it)


def assert_a_kill_leaves_nothing(process, workers):
    """Left to themselves, Ray's agents last for over a minute."""
    assert {each.nice() for each in workers} == {process.nice()}
    started_by_it = process.children(recursive=True)
    process.kill()
    assert_all_end(started_by_it, seconds=20)


def test_a_servers_ranks_have_its_priority_and_nothing_outlives_its_sigkill(staged):
    with serving(staged) as server:
        process = psutil.Process(server.process.pid)
        assert_a_kill_leaves_nothing(process, ranks_of(process))


def test_the_same_holds_for_a_datasets_workers(bundle, tmp_path):
    flags = ["--model", bundle("llama"), "-o", tmp_path, "--total-tokens", "1e9", "--ray", "local", "--threads", 1]
    with started(["dataset", *map(str, flags)]) as process:
        wait_for(process, tmp_path, 0)
        workers = [each for each in process.children(recursive=True) if each.name().startswith("ray::Drawer")]
        assert_a_kill_leaves_nothing(process, workers)


LOADED_BY_A_THREAD = """
import sys
from concurrent.futures import ThreadPoolExecutor
from qsample import LLM, QsampleError, SamplingParams

with ThreadPoolExecutor() as pool:
    models = [pool.submit(LLM, sys.argv[1]).result()]

def use():
    return models[0].generate([5], SamplingParams(seed=1, max_tokens=3))[0].token_ids

def needed(helpers):
    return {each for each in helpers if psutil.Process(each).name().startswith(("ray::_Remote", "raylet", "gcs"))}
"""


def test_ranks_outlive_the_thread_that_loaded_them_and_a_forked_child(staged):
    refusal = f"this process was forked from the one that holds the model's back end. {forks.ADVICE}"
    assert lines_of(LOADED_BY_A_THREAD, staged) == [refusal, "7", refusal, "7", "7", "7", "True True"]

"""A process for each rank, on a real Ray cluster."""

import gc
import json
import subprocess
import sys
import time

import openai
import psutil
import pytest

from qsample import LLM, QsampleError, SamplingParams
from qsample.store.locate import locate
from tests.dataset.test_command import rows
from tests.runtime.test_speculation import drafting
from tests.server.process import DEADLINE, NAME, official_client, serving
from tests.split.test_engine import everything

pytestmark = pytest.mark.ray


def ranks_of(process):
    return [each for each in alive(process.children(recursive=True)) if each.name().startswith("ray::_Remote")]


def alive(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def assert_all_end(processes):
    end = time.monotonic() + DEADLINE
    while left := alive(processes):
        assert time.monotonic() < end, left
        time.sleep(0.1)


def test_both_ways_with_speculation_on_loopback_and_then_a_rank_dies(both_ways, llm):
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


@pytest.mark.parametrize("options", [{"pipeline_parallel": 2}, {"tensor_parallel": 3}], ids=str)
def test_smollm2_gives_the_whole_bundles_tokens_and_its_ranks_end_with_it(smollm2, options):
    prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time, " * 70, "Why is the sky blue?"]
    kinds = [{"temperature": 0}, {"temperature": 0.8, "top_k": 50, "repetition_penalty": 1.1}, {"top_p": 0.95}, {}]
    params = [SamplingParams(seed=seed, max_tokens=24, **each) for seed, each in enumerate(kinds)]
    split = LLM(locate("smollm2", target="onnxruntime", **options).path, slots=4, threads=1)
    ranks = ranks_of(psutil.Process())
    assert split.generate(prompts, params) == LLM(smollm2, threads=1).generate(prompts, params)
    del split
    gc.collect()
    assert_all_end(ranks)


def test_generate_and_dataset_take_it(staged, bundle, tmp_path):
    def run(command, model, *flags):
        line = [sys.executable, "-m", "qsample", command, "--model", model, "--seed", 1, "--max-tokens", 9, *flags]
        done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    for name, model in {"split": staged, "whole": bundle("llama")}.items():
        run("dataset", model, "--total-tokens", 200, "-o", tmp_path / name)
    assert rows(tmp_path / "split") == rows(tmp_path / "whole")
    found = json.loads(run("generate", staged, "--prompt", "Hi", "--json", "--ray", "local"))
    assert found["token_ids"] == LLM(bundle("llama")).generate("Hi", SamplingParams(seed=1, max_tokens=9))[0].token_ids


def test_the_server_answers_then_reports_a_dead_rank_and_leaves_nothing_running(staged, llm):
    with serving(staged) as server:
        ask = {"model": NAME, "prompt": "Hi", "seed": 1, "max_tokens": 9}
        (expected,) = llm.generate("Hi", SamplingParams(seed=1, max_tokens=9))
        assert official_client(server).completions.create(**ask).choices[0].text == expected.text
        process = psutil.Process(server.process.pid)
        cluster = process.children(recursive=True)
        ranks_of(process)[0].kill()
        with pytest.raises(openai.InternalServerError, match="a rank's process died"):
            official_client(server).completions.create(**ask)
        assert server.http.get("/health").status_code == 503
        server.process.terminate()
        assert server.process.wait(DEADLINE) == 0
        assert_all_end(cluster)

"""The real checkpoint's log-probabilities, to the bit."""

import json
import subprocess
import sys

import pytest

from qsample import LLM, SamplingParams, export
from tests.runtime.test_speculation import drafting

OPENING = "A lighthouse stood on the rock, and every night its keeper climbed the stairs to light the lamp. " * 7
PROMPTS = [OPENING + "One night", OPENING + "In winter", "def fibonacci(n):\n", "1, 2, 3, 1, 2, 3, 1,", "Why"]
SETTINGS = [{"temperature": 0}, {"temperature": 0.8, "top_k": 50, "repetition_penalty": 1.1}, {"top_p": 0.9}]
SEEDED = [SamplingParams(seed=i, max_tokens=16, ignore_eos=True, logprobs=20, **SETTINGS[i % 3]) for i in range(5)]
PRECISIONS = {"float32": {}, "int4": {"quantize": "int4", "calibration": "none"}}


@pytest.mark.parametrize("precision", [*PRECISIONS, "int8"])
def test_nothing_about_a_step_changes_a_bit(request, tmp_path, precision):
    if precision == "int8":
        folder = request.getfixturevalue("smollm2_in_int8")
    else:
        folder = export(
            "smollm2", tmp_path / "out", target="onnxruntime", speculative_tokens=4, **PRECISIONS[precision]
        )
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    added = sum(size for name, size in sizes.items() if ".native." in name)
    assert 0 < added < 0.1 * (sum(sizes.values()) - added)
    assert precision != "int4" or sum(sizes.values()) < 105e6

    if precision == "int8":
        command = [sys.executable, "-m", "tests.native.measure", "memory", folder]
        megabytes = json.loads(subprocess.check_output(command))
        assert megabytes["open"] < 400 and megabytes["added"] < megabytes["64 caches"] / 10

    def bits(llm):
        return [(done.token_ids, done.logprobs, done.top_logprobs) for done in llm.generate(PROMPTS, SEEDED)]

    def opened(**settings):
        return LLM(folder, backend="native", **{"slots": 1, "threads": 1, "prefix_cache": False} | settings)

    expected = bits(opened())
    shared = opened(slots=4, threads=2, prefix_cache=True)
    assert bits(shared) == expected
    assert bits(shared) == expected  # from its cached prefixes

    chunked = opened(slots=5)
    chunked._runner.worker.engine._scheduler.max_chunk = 7
    assert bits(chunked) == expected

    speculating = drafting(opened(slots=2, speculate="lookup"), lengths=(4, 1, 3))
    assert bits(speculating) == expected
    assert sum(done.accepted for done in speculating.generate(PROMPTS[3], SEEDED[0])) > 0

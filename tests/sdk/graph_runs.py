"""Run the C library on ONNX Runtime, and `LLM` on the same requests."""

import copy
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest

from qsample import LLM, SamplingParams
from qsample.bundle import checksum

STORED = Path(__file__).parents[1] / "stored"
OK, BAD_ARGUMENT, BAD_BUNDLE, UNSUPPORTED, SELF_TEST_FAILED, RUN_FAILED = 0, 1, 3, 4, 6, 7
SETTINGS = [
    {"temperature": 0, "repetition_penalty": 1.3},
    {"top_p": 0.95, "presence_penalty": 1.5, "frequency_penalty": 1.0, "logprobs": 2},  # needs any dense graph
    {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.5, "logprobs": 3, "no_repeat_ngram_size": 1},
    {"min_p": 0.05, "logit_bias": {7: 4.0, 9: -2.0, 30: 3.0}, "min_tokens": 2, "stop_token_ids": [7, 30]},
]
WITH_DRAFTS = {"target": "portable", "no_control_flow": True, "speculative_tokens": 4}
STATIC = {"batch_size": 3, "prefill_length": 16}
QUICK = {"ASAN_OPTIONS": "malloc_context_size=0"}  # ONNX Runtime allocates too often to record each call's stack


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(4, 40, count).tolist()


def workload(longest=300, most_tokens=9, **settings):
    """More requests than slots, so that prompts share steps with decoding. Later ones rewind to the same start."""
    start = some_ids(4, seed=100)
    prompts = [start + some_ids(length, seed) for seed, length in enumerate([1, longest, 5, 16, 1, 15, 17])] + [[9]]
    return [
        {
            "prompt": prompt,
            "seed": seed,
            "max_tokens": 2 + 5 * seed % (most_tokens - 1),
            **SETTINGS[seed % 4],
            **settings,
        }
        for seed, prompt in enumerate(prompts)
    ]


def run(build, folder, requests, *flags, failures=0, **more):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = build.run(
        "qsample-run",
        "--model",
        folder,
        "--input",
        "-",
        "--json",
        "--threads",
        1,
        *flags,
        input=lines,
        env=os.environ | QUICK,
        **more,
    )
    assert (done.returncode, done.stderr.count("Error: ")) == (min(failures, 1), failures), done.stderr
    return [json.loads(line) for line in done.stdout.split("\n") if line.startswith("{")]  # Qualcomm's library prints


def from_python(folder, requests, backend, **options):
    params = [SamplingParams(**{key: each[key] for key in each.keys() - {"prompt"}}) for each in requests]
    return LLM(folder, backend=backend, threads=1, **options).generate([each["prompt"] for each in requests], params)


def assert_same(found, expected, tolerance=1e-4):
    assert [each["token_ids"] for each in found] == [each.token_ids for each in expected]
    for own, other in zip(found, expected, strict=True):
        assert own["logprobs"] == (other.logprobs and pytest.approx(other.logprobs, abs=tolerance))
        for best, others in zip(own["top_logprobs"] or [], other.top_logprobs or [], strict=True):
            assert {int(token): value for token, value in best.items()} == pytest.approx(dict(others), abs=tolerance)


class Editable:
    """A copy of a bundle, whose manifest has no checksums of its keys."""

    def __init__(self, folder, tmp_path):
        self.path = shutil.copytree(folder, tmp_path / "copy")
        self._original = json.loads((folder / "qsample.json").read_text()) | {"key_checksums": {}}

    @contextmanager
    def manifest(self):
        """Each edit starts from the original."""
        edited = copy.deepcopy(self._original)
        yield edited
        (self.path / "qsample.json").write_text(json.dumps(edited))

    def list_files(self, *names):
        with self.manifest() as manifest:
            manifest["files"] |= {name: asdict(checksum(self.path / name)) for name in names}


class Outcome(NamedTuple):
    ids: str
    code: int
    words: str  # the failure's message, or else the back end's name


@contextmanager
def opener(build, env=None, **options):
    """Gives a function that opens a folder and runs two requests. One process serves all its calls."""
    command = [
        *build.command("open_each"),
        *(str(word) for pair in ({"threads": 1} | options).items() for word in pair),
    ]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | QUICK | (env or {})) as child:

        def attempt(folder):
            print(folder, file=child.stdin, flush=True)
            line = next(line for line in child.stdout if "\t" in line)
            ids, code, words = line.removesuffix("\n").split("\t", 2)
            return Outcome(ids, int(code), words)

        attempt.pid = child.pid
        yield attempt
    assert child.returncode == 0


def outcome(build, folder, env=None, **options):
    with opener(build, env, **options) as attempt:
        return attempt(folder)


def this_runtime(folder):
    """The environment in which a program loads the ONNX Runtime that this Python imports, and finds its providers."""
    for library in (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime*"):
        (folder / re.sub(r"(\.so\.1)\..*", r"\1", library.name)).symlink_to(library)
    return {"LD_LIBRARY_PATH": str(folder)}

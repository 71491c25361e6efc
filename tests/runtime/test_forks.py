"""A forked child has a model's memory and none of its threads. It exits, and takes nothing from its parent."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from qsample import LLM, LogitsSampler, QsampleError
from qsample.backends import forks
from tests.backends.stand_ins import stand_in_gpu

# After a program that defines `models` and `use`. Each child ends as a program does, through the interpreter's exit.
CHILDREN = """
import gc, os, sys, time, psutil

def helpers():
    return {each.pid for each in psutil.Process().children(recursive=True)}

def drop():
    models.clear()
    gc.collect()

def use_and_say():
    try:
        print("the same" if use() == expected else "another")
    except QsampleError as error:
        print(error)

expected = use()
before = helpers()
for action, pause in [(use_and_say, 0), (use_and_say, 0.3), (drop, 0), (lambda: None, 0)]:
    time.sleep(pause)  # idle threads spin at first, and then sleep
    if not (child := os.fork()):
        action()
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
print(use() == expected, needed(before) <= helpers())
"""
ON_THE_CPU = """
import sys, numpy as np
from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, Transcriber

text, speech, sampler = sys.argv[1:]
models = [LLM(text, backend=name, threads=2) for name in ("native", "onnxruntime")]
models += [Transcriber(speech, threads=2, slots=1), LogitsSampler(sampler, threads=2)]
params = SamplingParams(seed=1, max_tokens=3, temperature=0)

def use():
    *llms, transcriber, sampler = models
    sampler.admit(0, params)
    found = [sampler.step([[0, 0, 1, 0]]).tolist(), transcriber.transcribe(np.sin(np.arange(16000) / 9), params)]
    return found + [llm.chat([{"role": "user", "content": "Hi"}], params)[0].token_ids for llm in llms]

def needed(helpers):
    assert helpers, "a process renders the chat template"
    return helpers
"""


def lines_of(program, *arguments):
    command = [sys.executable, "-c", program + CHILDREN, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            output = process.communicate(timeout=120)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    return output.splitlines()


def test_a_child_uses_or_drops_each_kind_of_model_and_exits(bundle, sampler_bundle):
    lines = lines_of(ON_THE_CPU, bundle("llama"), bundle("whisper"), sampler_bundle(4))
    assert lines == ["the same", "7", "the same", "7", "7", "7", "True True"]


def test_a_child_is_refused_its_parents_gpu_and_leaves_its_kernels_alone(bundle, sampler_bundle, monkeypatch):
    with stand_in_gpu("tensorrt_rtx") as gpu:
        llm = LLM(gpu.compiled(bundle("llama")), backend="onnxruntime-cuda")
        sampler = LogitsSampler(folder := gpu.compiled(sampler_bundle(4)), backend="tensorrt")
        child = os.getpid() + 1
        monkeypatch.setattr(forks, "os", type("os", (), {"getpid": lambda: child}))
        for call, argument in [(llm.generate, [5]), (sampler.admit, 0), (sampler.step, [[0, 0, 1, 0]])]:
            with pytest.raises(QsampleError, match="Load the model after the fork"):
                call(argument)
        del sampler, call
        gc.collect()
        assert not (folder / "model.plan.cache").exists()

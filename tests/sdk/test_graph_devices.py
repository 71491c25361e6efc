"""The C library on ONNX Runtime's providers for devices, each with what stands in for its device."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.sdk.graph_runs import (
    SELF_TEST_FAILED,
    Editable,
    assert_same,
    from_python,
    outcome,
    run,
    this_runtime,
    workload,
)
from tests.targets import cuda_stand_in
from tests.targets.test_npu import TINY


@pytest.mark.webgpu
def test_webgpu_gives_llms_tokens(built, bundle):
    import onnxruntime_ep_webgpu as plugin

    folder, build = bundle("llama", target="webgpu", dtype="float32", speculative_tokens=4), built("onnxruntime")
    library, requests = Path(plugin.get_library_path()), workload(longest=40)
    found = run(build, folder, requests, "--provider-library", f"./{library.name}", "--slots", 2, cwd=library.parent)
    assert_same(found, from_python(folder, requests, "webgpu", slots=2))
    assert any(each["cached_tokens"] for each in found)
    assert "the webgpu back end needs provider_library" in outcome(build, folder).words
    assert "provider_library: cannot find ./none" in outcome(build, folder, provider_library="./none").words


@pytest.mark.qnn
@pytest.mark.filterwarnings("ignore:no Qualcomm NPU")
def test_qualcomms_simulator_gives_llms_tokens_and_runs_only_if_asked_for(built, bundle):
    import onnxruntime_qnn as plugin

    folder, build, library = bundle("llama", **TINY), built("onnxruntime"), plugin.get_library_path()
    requests = workload(longest=12, most_tokens=4)[:4]
    found = run(build, folder, requests, "--backend", "qnn-simulator", "--provider-library", library)
    assert_same(found, from_python(folder, requests, "qnn"))
    assert "offers no device for the qnn back end" in outcome(build, folder, provider_library=library).words


COUNTING = """#include <stdio.h>
extern long captures, replays, spoilers;
__attribute__((destructor)) static void report(void) { fprintf(stderr, "\\n%ld %ld %ld", captures, replays, spoilers); }
"""


@pytest.mark.cuda
def test_the_cuda_provider_captures_a_decode_step_over_stand_ins(built, bundle, tmp_path):
    """No kernel runs, so every token is 0, and the self-test must notice."""
    edited, build = Editable(bundle("llama", target="cuda", speculative_tokens=4), tmp_path), built("onnxruntime")
    cuda_stand_in.build(tmp_path)
    environment = this_runtime(tmp_path)
    assert outcome(build, edited.path, environment).code == SELF_TEST_FAILED
    assert "libnvinfer" in outcome(build, bundle("llama"), environment, backend="onnxruntime-tensorrt").words

    with edited.manifest() as manifest:
        del manifest["files"]["self_test.json"]
    command = ["cc", "-shared", "-fPIC", "-o", "counting.so", "-xc", "-", "-xnone", *tmp_path.glob("libcudart.*")]
    subprocess.run(command, input=COUNTING, text=True, cwd=tmp_path, check=True)
    flags = ["--model", edited.path, "--input", "-", "--json", "--max-tokens", 7, "--ignore-eos"]
    environment |= {"LD_PRELOAD": str(tmp_path / "counting.so")}
    done = build.run("qsample-run", *flags, input='{"prompt": [5, 6, 7]}\n' * 2, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines()[-1] == "1 4 0"  # of six decode steps, the third is captured and then replayed

"""The real onnxruntime-gpu wheel with no GPU, over `cuda_stand_in.c` under the names of NVIDIA's libraries.

`python -m tests.targets.cuda_stand_in`, with `build`'s folder on the library path, reads the paths of bundles. For each
it reports where the provider places the step, and what the back end's steps ask of CUDA. It is a process of its own so
that torch is not in it, which may have loaded the real libraries.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import numpy as np
import onnxruntime as ort

from qsample import SamplingParams
from qsample.backends import Setup, runner
from qsample.backends.onnxruntime import installs
from qsample.backends.onnxruntime.gpu import CUDA, CudaProviderBackend
from qsample.bundle import Bundle
from qsample.runtime import batch as batches
from qsample.runtime.request import Request
from tests.backends import fake_cuda

COUNTERS = ("launches", "uploads", "downloads", "captures", "replays", "spoilers")


class HostDriver(fake_cuda.Driver):
    """Its device addresses are the host's, so that ONNX Runtime can use them."""

    def cuMemAlloc(self, size):
        block = np.zeros(size + 256, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self._gpu.device[block.ctypes.data] = block
        return fake_cuda.OK, block.ctypes.data


def _output(*command, **settings):
    return subprocess.run(command, check=True, stdout=PIPE, text=True, **settings).stdout


def build(folder):
    provider = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    imported = re.findall(r" U (_*cu\w+)", _output("nm", "--dynamic", "--undefined-only", provider))
    looked_up = [name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())]
    functions = [f"__attribute__((weak)) int {name}(void) {{ return 0; }}" for name in {*imported, *looked_up}]
    (folder / "rest.c").write_text("\n".join(functions))
    _output("cc", "-c", "-fPIC", Path(__file__).with_suffix(".c"), "rest.c", cwd=folder)
    needed = re.findall(r"NEEDED +(libcu\S+)", _output("objdump", "--private-headers", provider))
    for name in [*needed, "libcudnn.so.9"]:  # each has every function, and the provider takes that library's own
        flags = f"-Wl,-soname,{name},--default-symver,-Bsymbolic"
        _output("cc", "-shared", flags, "-o", name, "cuda_stand_in.o", "rest.o", cwd=folder)


@contextmanager
def reporter(libraries):
    """Gives a function from a bundle to its report. One process serves them all, since it takes a second to start."""
    settings = {"env": os.environ | {"LD_LIBRARY_PATH": str(libraries)}, "cwd": Path(__file__).parents[2], "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], stdin=PIPE, stdout=PIPE, **settings) as child:

        def report(bundle):
            print(bundle, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield report
    assert child.returncode == 0


def _variables(name):
    paths = Path(os.environ["LD_LIBRARY_PATH"]).glob("lib*")
    return [ctypes.c_long.in_dll(ctypes.CDLL(path), name) for path in paths]


def _take_counts():
    counts = {}
    for name in COUNTERS:
        for counter in _variables(name):
            if counter.value:
                counts[name], counter.value = counts.get(name, 0) + counter.value, 0
    return counts


def _placement(bundle):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(bundle.best_graph(CudaProviderBackend.runtime).path, options, [CUDA])
    placed = {}
    for part in session.get_provider_graph_assignment_info():
        placed.setdefault(part.ep_name, []).extend(node.op_type for node in part.get_nodes())
    return placed


def _steps(bundle):
    batch = batches.Batch("onnxruntime-cuda", bundle, Setup(2, threads=1))
    for slot in range(2):
        batch.admit(slot, Request([], 3, SamplingParams(logit_bias={3: 1, 4: 1, 5: 1}), 0, frozenset(), 0))
    _take_counts()

    def step(*chunks, **drafts):
        batch.run(range(2), chunks, **drafts)
        return _take_counts()

    steps = {"prefill": [step([1] * 7, [4]), step([1] * 7, [])], "decode": [step([1], [2]) for _ in range(5)]}
    if bundle.manifest.options.speculative_tokens:
        steps["drafts"] = [step([1, 2, 3], [2], drafts=[2, 0]) for _ in range(5)]
    for variable in _variables("true_conditions"):
        variable.value = 6
    with mock.patch.object(runner, "pending_rows", lambda _: np.arange(2)):  # no kernel runs, so no row is pending
        steps["dense"] = step([1], [2])
    for variable in _variables("true_conditions"):
        variable.value = 0
    return steps


if __name__ == "__main__":
    gpu = fake_cuda.Gpu()
    gpu.memory = 1 << 33
    sys.modules["cuda.bindings.driver"] = HostDriver(gpu)
    installs.overlap = lambda: None  # tox borrows the CPU's build, which this one hides
    ort.preload_dlls = lambda: None
    batches.passes_self_test = lambda *_: True  # it needs kernels that compute
    for line in sys.stdin:
        opened = Bundle(line.rstrip("\n"))
        print(json.dumps({"placed": _placement(opened), **_steps(opened)}), flush=True)

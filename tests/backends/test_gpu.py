"""The four GPU back ends on real hardware: `pytest -m gpu`. With a GPU present, a missing library is a failure."""

import ctypes
import functools
import shutil
import sys

import pytest

from qsample import LLM, SamplingParams
from qsample.backends import Setup, open_backend, resolve
from qsample.backends.tensorrt import plan
from qsample.bundle import Bundle
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.verify.checks import verify
from tests.backends import workload
from tests.checkpoints import PIECES


def has_gpu():
    """Asks the driver itself, so that neither a missing package nor a fault of ours can skip these tests."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU")]
every_backend = pytest.mark.parametrize(
    "backend", ["tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt", "torch-cuda"]
)
STATIC = {"no_control_flow": True, "batch_size": workload.SLOTS, "prefill_length": 8}


@pytest.fixture(scope="module")
def ready(tmp_path_factory):
    """A bundle as `backend` needs it."""

    @functools.cache
    def compiled(source):
        folder = shutil.copytree(source, tmp_path_factory.mktemp("compiled") / "bundle")
        plan.compile_bundle(Bundle(folder))
        return folder

    return lambda source, backend: compiled(source) if backend == "tensorrt" else source


@every_backend
@pytest.mark.parametrize("options", [{}, {"no_control_flow": True}, STATIC], ids=["default", "flat", "static"])
def test_mixed_requests_give_the_cpu_tokens(bundle, ready, backend, options):
    source = bundle("llama", **options)
    workload.assert_same(workload.generate(ready(source, backend), backend), workload.generate(source, "onnxruntime"))


@every_backend
def test_the_sampler_alone_gives_the_cpu_tokens(sampler_bundle, ready, backend):
    source = sampler_bundle(50257)
    assert workload.sample(ready(source, backend), backend) == workload.sample(source, "onnxruntime")


@every_backend
def test_a_failed_request_does_not_poison_its_slot(bundle, ready, backend):
    llm = LLM(ready(bundle("scripted"), backend), backend=backend, slots=2)
    failed, beside, after = llm.generate([[4, 4, 4, PIECES.index("C")], [7], [4]], SamplingParams(max_tokens=3))
    assert (failed.finish_reason, beside.token_ids, after.token_ids) == ("error", [10, 11, 12], [5, 9])


@every_backend
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"quantize": "int8"}], ids=["float32", "float16", "int8"]
)
def test_verify_passes(bundle, ready, backend, options):
    report = verify(Bundle(ready(bundle("llama", **options), backend)), backend=backend, tokens=64)
    assert report.passed, report.as_table()


def test_auto_takes_the_plan(bundle, ready):
    compiled = Bundle(ready(bundle("llama"), "tensorrt"))
    assert resolve("auto", compiled) == "tensorrt"
    assert type(open_backend("auto", compiled, Setup(2))).__name__ == "TensorRTBackend"


def test_a_graph_without_control_flow_is_captured(bundle, ready):
    batch = Batch("tensorrt", Bundle(ready(bundle("llama", no_control_flow=True), "tensorrt")), Setup(1))
    batch.admit(0, Request([], 1, SamplingParams(top_k=5), 0, frozenset(), 0))
    assert all(batch.run(range(1), [[5]])["tokens"].item() >= 0 for _ in range(8))
    assert batch.backend.capturable  # a failed capture turns this off


def test_the_cuda_targets_sampler_gives_the_cpu_tokens(sampler_bundle):
    found = workload.sample(sampler_bundle(50257, target="cuda"), "onnxruntime-cuda")
    assert found == workload.sample(sampler_bundle(50257), "onnxruntime")


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gemma3", {"quantize": "int8"})])
def test_the_cuda_target_verifies(bundle, family, options):
    report = verify(Bundle(bundle(family, target="cuda", **options)), backend="onnxruntime-cuda", tokens=64)
    assert report.passed, report.as_table()

"""The GPU back ends that run graphs, on real hardware: `pytest -m gpu`. One whose library is absent is skipped."""

from functools import partial

import pytest

from qsample import LLM, SamplingParams
from qsample.backends import Setup, open_backend, resolve
from qsample.bundle import Bundle
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.verify.checks import verify
from tests.backends import workload
from tests.checkpoints import PIECES
from tests.gpu import needs_gpu
from tests.gpu_bundles import bundle_for, working_ahead

pytestmark = needs_gpu
BACKENDS = ["tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt", "torch-cuda"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
VOCAB = 50257
FORMS = {
    "default": {},
    "flat": {"no_control_flow": True},
    "static": {"no_control_flow": True, "batch_size": workload.SLOTS, "prefill_length": 8},
}
PRECISIONS = {"float32": {}, "float16": {"dtype": "float16"}, "int8": {"quantize": "int8"}}
ON_THE_CUDA_TARGET = [("llama", {"target": "cuda"}), ("gemma3", {"target": "cuda", "quantize": "int8"})]


@pytest.fixture(scope="module")
def ready(shared):
    """Gives a bundle as a back end needs it."""
    llamas = [("llama", options) for options in (*FORMS.values(), PRECISIONS["float16"], PRECISIONS["int8"])]
    wanted = [(backend, *each) for backend in BACKENDS for each in (*llamas, (VOCAB, {}), ("scripted", {}))]
    wanted += [("onnxruntime-cuda", *each) for each in (*ON_THE_CUDA_TARGET, (VOCAB, {"target": "cuda"}))]
    with working_ahead(shared, wanted):
        yield partial(bundle_for, shared)


@every_backend
@pytest.mark.parametrize("form", FORMS)
def test_mixed_requests_give_the_cpu_tokens(bundle, ready, backend, form):
    found = workload.generate(ready(backend, "llama", **FORMS[form]), backend)
    workload.assert_same(found, workload.generate(bundle("llama", **FORMS[form]), "onnxruntime"))


@every_backend
def test_the_sampler_alone_gives_the_cpu_tokens(sampler_bundle, ready, backend):
    assert workload.sample(ready(backend, VOCAB), backend) == workload.sample(sampler_bundle(VOCAB), "onnxruntime")


@every_backend
def test_a_failed_request_does_not_poison_its_slot(ready, backend):
    llm = LLM(ready(backend, "scripted"), backend=backend, slots=2)
    failed, beside, after = llm.generate([[4, 4, 4, PIECES.index("C")], [7], [4]], SamplingParams(max_tokens=3))
    assert (failed.finish_reason, beside.token_ids, after.token_ids) == ("error", [10, 11, 12], [5, 9])


@every_backend
@pytest.mark.parametrize("precision", PRECISIONS)
def test_verify_passes(ready, backend, precision):
    report = verify(Bundle(ready(backend, "llama", **PRECISIONS[precision])), backend=backend, tokens=64)
    assert report.passed, report.as_table()


def test_auto_takes_the_plan(ready):
    compiled = Bundle(ready("tensorrt", "llama"))
    assert resolve("auto", compiled) == "tensorrt"
    assert type(open_backend("auto", compiled, Setup(2))).__name__ == "TensorRTBackend"


def test_a_graph_without_control_flow_is_captured(ready):
    batch = Batch("tensorrt", Bundle(ready("tensorrt", "llama", **FORMS["flat"])), Setup(1))
    batch.admit(0, Request([], 1, SamplingParams(top_k=5), 0, frozenset(), 0))
    assert all(batch.run(range(1), [[5]])["tokens"].item() >= 0 for _ in range(8))
    assert batch.backend.capturable  # a failed capture turns this off


def test_the_cuda_targets_sampler_gives_the_cpu_tokens(sampler_bundle, ready):
    found = workload.sample(ready("onnxruntime-cuda", VOCAB, target="cuda"), "onnxruntime-cuda")
    assert found == workload.sample(sampler_bundle(VOCAB), "onnxruntime")


@pytest.mark.parametrize(("family", "options"), ON_THE_CUDA_TARGET)
def test_the_cuda_target_verifies(ready, family, options):
    report = verify(Bundle(ready("onnxruntime-cuda", family, **options)), backend="onnxruntime-cuda", tokens=64)
    assert report.passed, report.as_table()

import numpy as np
import onnxruntime as ort
import pytest

from qsample.backends.openvino.backend import compile_for_cpu, import_openvino
from tests import portability
from tests.graph import one_thread


def on_onnxruntime(model):
    session = ort.InferenceSession(model, one_thread())
    return lambda feeds, name: session.run([name], feeds)[0]


def on_openvino(model):
    compiled = compile_for_cpu(import_openvino().Core().read_model(model))
    return lambda feeds, name: compiled(feeds)[name]


@pytest.fixture(scope="module", params=[on_onnxruntime, pytest.param(on_openvino, marks=pytest.mark.openvino)])
def runtime(request):
    return request.param


@pytest.fixture(params=[on_onnxruntime, "native", pytest.param(on_openvino, marks=pytest.mark.openvino)])
def sampler(request, sampler_bundle):
    """A new one for each test, since OpenVINO has faults that show only on the first run at a size."""
    folder = sampler_bundle(portability.VOCAB)
    if request.param == "native":
        return on_onnxruntime(folder / "model.native.onnx")
    return request.param(folder / "model.onnx")


@pytest.mark.parametrize("kind", portability.KINDS)
def test_equal_logits_and_seeds_give_torchs_tokens(sampler, kind, record_property):
    tokens = np.concatenate([sampler(batch, "tokens") for batch in portability.in_batches(portability.feeds(kind))])
    agreeing = np.count_nonzero(tokens.ravel() == portability.eager_tokens(kind))
    record_property("agreeing", int(agreeing))
    assert tokens.min() >= 0
    assert agreeing >= 0.999 * portability.DRAWS


def test_the_integer_noise_is_identical(runtime):
    model, feeds, expected = portability.noise_case()
    assert len(np.unique(expected)) > 0.99 * expected.size
    assert np.array_equal(runtime(model)(feeds, "bits"), expected)

"""Each vendor's toolchain takes the processors, and gives the eager modules' tokens."""

import pytest

from qsample import LLM, LogitsSampler, QsampleError
from tests.processors import cases
from tests.processors.cases import EVERYTHING, VOCAB


@pytest.fixture(scope="module")
def for_vendors(sampler_bundle):
    return sampler_bundle(VOCAB, processors=EVERYTHING, target=cases.Named(["openvino", "webgpu", "tensorrt", "cuda"]))


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("openvino", "webgpu")]
)
def test_a_runtime_draws_the_eager_tokens(for_vendors, backend):
    assert cases.tokens(for_vendors, backend, cases.mixed()) == cases.tokens(for_vendors, "torch", cases.mixed())

"""The tensorrt target on real hardware: `pytest -m gpu`."""

from functools import partial

import pytest

from qsample.bundle import Bundle
from qsample.verify.checks import verify
from tests.backends import workload
from tests.gpu import needs_gpu
from tests.gpu_bundles import bundle_for, working_ahead

pytestmark = needs_gpu
VERIFIED = [("llama", {}), ("llama", {"quantize": "int4"}), ("gemma3", {}), ("gpt2", {})]


@pytest.fixture(scope="module")
def compiled(shared):
    cases = [*VERIFIED, ("llama", {"dtype": "float32"})]
    with working_ahead(shared, [("tensorrt", family, options | {"target": "tensorrt"}) for family, options in cases]):
        yield partial(bundle_for, shared, "tensorrt", target="tensorrt")


@pytest.mark.parametrize(("family", "options"), VERIFIED)
def test_fused_attention_passes_verify(compiled, family, options):
    report = verify(Bundle(compiled(family, **options)), backend="tensorrt", tokens=48)
    assert report.passed, report.as_table()


def test_the_step_and_the_dense_plan_give_the_cpu_tokens(bundle, compiled):
    found = workload.generate(compiled("llama", dtype="float32"), "tensorrt")
    workload.assert_same(found, workload.generate(bundle("llama"), "onnxruntime"))

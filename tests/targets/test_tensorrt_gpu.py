"""The tensorrt target on real hardware: `pytest -m gpu`."""

import shutil

import pytest

from qsample.backends.tensorrt import plan
from qsample.bundle import Bundle
from qsample.verify.checks import verify
from tests.backends import workload
from tests.backends.test_gpu import pytestmark  # noqa: F401


def compiled(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "bundle")
    plan.compile_bundle(Bundle(folder))
    return folder


@pytest.mark.parametrize(("family", "quantize"), [("llama", None), ("llama", "int4"), ("gemma3", None), ("gpt2", None)])
def test_fused_attention_passes_verify(bundle, tmp_path, family, quantize):
    folder = compiled(bundle(family, target="tensorrt", quantize=quantize), tmp_path)
    report = verify(Bundle(folder), backend="tensorrt", tokens=48)
    assert report.passed, report.as_table()


def test_the_step_and_the_dense_plan_give_the_cpu_tokens(bundle, tmp_path):
    folder = compiled(bundle("llama", target="tensorrt", dtype="float32"), tmp_path)
    workload.assert_same(workload.generate(folder, "tensorrt"), workload.generate(bundle("llama"), "onnxruntime"))

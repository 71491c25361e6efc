"""`qsample compile`, with the real TensorRT-RTX."""

import json
import os
import re
import shutil
import sys

import onnx
import pytest
from click.testing import CliRunner

from qsample import LogitsSampler, QsampleError, backends
from qsample.backends.tensorrt import plan
from qsample.bundle import Bundle, write_manifest
from qsample.cli import main
from tests.backends import workload
from tests.backends.plans import compile_, compiled, first_profile_only

pytestmark = pytest.mark.tensorrt


def test_the_alias_generates_and_compiles(smollm2, tmp_path, monkeypatch):
    folder = shutil.copytree(smollm2, tmp_path / smollm2.name, copy_function=os.link)
    monkeypatch.setenv("QSAMPLE_CACHE", str(tmp_path))  # so that the shared bundle gets no plan
    prompt = ["--prompt", "The capital of France is", "--temperature", "0", "--max-tokens", "1"]
    assert CliRunner().invoke(main, ["generate", "--model", "smollm2", *prompt]).stdout == " Paris\n"
    with first_profile_only():
        assert compile_("smollm2").exit_code == 0
    assert (folder / "model.plan").stat().st_size > 500e6
    (folder / "model.plan").unlink()


def test_a_speech_model_gets_a_plan_for_its_encoder_too(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")  # glibc then makes a use of freed memory in TensorRT crash every time
    folder, _ = compiled(bundle("whisper", target="tensorrt", quantize="int8"), tmp_path)
    assert (folder / "model.plan.encoder").stat().st_size > 100_000


def test_export_sampler_compiles(tmp_path):
    command = ["export-sampler", "--vocab-size", "50257", "--return-probs", "--compile", "-o", str(tmp_path / "out")]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.stdout.split() == [str(tmp_path / "out"), str(tmp_path / "out" / "model.plan")]


def test_the_sampler_alone_compiles_for_turing_too(sampler_bundle, tmp_path):
    bundle = Bundle(compiled(sampler_bundle(773, target="tensorrt"), tmp_path, "--turing")[0])
    assert all(plan.read_plan(bundle, plan._read_record(bundle), purpose) for purpose in ("step", "dense"))


@pytest.mark.skipif(plan.has_gpu(), reason="this is about a machine with no GPU")
def test_a_plan_of_static_shapes_is_recorded_and_left_alone_without_a_gpu(sampler_bundle, tmp_path):
    source = sampler_bundle(773, no_control_flow=True, batch_size=workload.SLOTS, prefill_length=2)
    bundle = Bundle(compiled(source, tmp_path)[0])
    record = json.loads((bundle.path / plan.PLAN_RECORD).read_text())
    assert (record["library"], record["gpu"]) == (f"tensorrt_rtx {plan.import_tensorrt().__version__}", plan.ANY_GPU)
    assert record["max_slots"] == workload.SLOTS
    assert plan.read_plan(bundle, plan._read_record(bundle), "step") == (bundle.path / plan.PLAN).read_bytes()
    assert backends.resolve("auto", bundle) == "onnxruntime"  # a static bundle has only the portable graph
    with pytest.raises(QsampleError, match="no NVIDIA GPU is usable"):
        LogitsSampler(bundle.path, backend="tensorrt")


LOOP_IN_IF = """y = If(c) <
    then_branch = t () => (float[2] a) {
        a = Loop("", c, x) <body = b (int64 i, bool go, float[2] v) => (bool more, float[2] w) {
            w = Add(v, v) s = ReduceSum<keepdims = 0>(w) more = Less(s, limit) }> },
    else_branch = e () => (float[2] d) { d = Neg(x) }>"""


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            "i = Cast<to = 6>(x) j = BitwiseNot(i) k = Cast<to = 1>(j) y = Where(c, k, limit)",
            "cannot parse.*BitwiseNot",
        ),
        (LOOP_IN_IF, "built no plan"),
        ("y = Add(x, limit)", "ignores an input.*Unused Input: c"),
    ],
    ids=["parser error", "empty result", "unused input"],
)
def test_a_graph_that_tensorrt_refuses_fails_with_the_cause(sampler_bundle, tmp_path, body, cause):
    folder = shutil.copytree(sampler_bundle(4), tmp_path / "bundle")
    header = '<ir_version: 10, opset_import: ["": 24]> g (float[2] x, bool c, float limit) => (float[2] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), folder / "model.onnx")
    write_manifest(folder, Bundle(folder).manifest)
    result = compile_(folder)
    assert result.exit_code == 1
    assert re.search(cause, result.stderr), result.stderr
    assert not list(folder.glob("*plan*"))


def test_missing_tensorrt_says_what_to_install(sampler_bundle, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "pip install tensorrt-rtx" in compile_(sampler_bundle(4)).stderr

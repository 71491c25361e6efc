import json
import re
import shutil
import sys

import onnx
import pytest
from click.testing import CliRunner

from qsample.bundle import Bundle, write_manifest
from qsample.cli import main
from tests.checkpoints import FAMILIES

pytestmark = pytest.mark.tensorrt


def compile_(folder):
    scribble = {"MALLOC_PERTURB_": "165"}  # glibc then makes a use of freed memory in TensorRT crash every time
    return CliRunner().invoke(main, ["compile", "--model", str(folder)], catch_exceptions=False, env=scribble)


def assert_builds(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "bundle")
    result = compile_(folder)
    assert result.exit_code == 0, result.stderr
    assert (folder / "model.plan").stat().st_size > 100_000
    assert json.loads((folder / "model.plan.json").read_text())["library"].startswith("tensorrt")


# A plan takes many seconds, and these bring TensorRT nothing that the others do not.
ALIKE = ["llama3-rope", "llama-dynamic-rope", "gemma1", "gemma3-multimodal", "mistral", "qwen2", "qwen3"]
BUILT = [family for family in FAMILIES if family not in ALIKE]


@pytest.mark.parametrize("family", BUILT)
def test_each_family_builds_a_plan(bundle, tmp_path, family):
    assert_builds(bundle(family), tmp_path)


def test_the_other_families_have_no_other_operator(bundle):
    def operators(families):
        return {node.op_type for family in families for node in onnx.load(bundle(family) / "model.onnx").graph.node}

    assert operators(ALIKE) <= operators(BUILT)


@pytest.mark.parametrize("family", ["long-gemma4", "qwen3-next", "gpt-oss", "long-llama4"])
def test_so_do_rings_shared_caches_hybrids_and_sinks_for_its_own_target(bundle, tmp_path, family):
    shared = {"dtype": "float32", "speculative_tokens": 4} if family == "long-gemma4" else {}  # with test_state.py
    assert_builds(bundle(family, target="tensorrt", **shared), tmp_path)


def test_export_sampler_compiles(tmp_path, capfd):
    command = ["export-sampler", "--vocab-size", "50257", "--return-probs", "--compile", "-o", str(tmp_path / "out")]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.stdout.split() == [str(tmp_path / "out"), str(tmp_path / "out" / "model.plan")]
    assert "compile " in capfd.readouterr().err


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

"""Half-precision and quantized bundles."""

import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from safetensors.torch import load_file, save_file

from qsample import LLM, QsampleError, export
from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.exporter.editing import Builder
from qsample.exporter.passes.weights import coarse_head
from qsample.exporter.quantize import rounding
from qsample.runtime.batch import Batch
from qsample.store.sources import find_source
from qsample.verify.checks import verify
from tests.checkpoints import NUM_VALID, PIECES, VOCAB
from tests.exporter.test_families import eager_logprobs, largest_error
from tests.graph import Graph

VARIANTS = {
    "float16": ("llama", {"dtype": "float16"}),
    "bfloat16": ("gemma3", {"dtype": "bfloat16"}),
    "int8": ("gpt2", {"quantize": "int8"}),
    "int4, experts": ("mixtral", {"quantize": "int4"}),
    "int4 in float16, coarse head": (
        "llama",
        {"quantize": "int4", "calibration": "none", "dtype": "float16", "coarse_head": True},
    ),
    "fp8": ("llama", {"quantize": "fp8"}),
}


@pytest.fixture(params=VARIANTS)
def variant(request, bundle):
    family, options = VARIANTS[request.param]
    return bundle(family, **options)


@pytest.mark.parametrize("backend", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.openvino)])
def test_each_precision_passes_verify(variant, backend):
    report = verify(Bundle(variant), backend=backend, tokens=256)
    assert report.passed, report.as_table()


def test_each_precision_is_standard(variant):
    onnx.checker.check_model(variant / "model.onnx", full_check=True)
    assert [opset.domain for opset in onnx.load(variant / "model.onnx").opset_import] == [""]


def test_the_standard_int8_graph_is_close_to_the_source(checkpoint, bundle):
    ids = np.random.default_rng(0).integers(4, NUM_VALID, (2, 24))
    error = largest_error(
        Graph(bundle("gpt2", quantize="int8")), ids, eager_logprobs(checkpoint("gpt2"), ids), [20, 1, 1]
    )
    assert 1e-4 < error < 0.2


@pytest.mark.parametrize("name", ["model.onnx", "model.onnxruntime.onnx"])
def test_onnx_runtime_runs_quantized_kernels_and_dequantizes_no_table(bundle, tmp_path, name):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    ort.InferenceSession(bundle("gpt2", quantize="int8") / name, options)
    graph = onnx.load(tmp_path / "optimized.onnx").graph
    kinds = [node.op_type for node in graph.node]
    assert kinds.count("MatMulNBits") == 2 * 4 + 1
    assert "DequantizeLinear" not in kinds
    assert not [
        t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT and np.prod(t.dims) >= 64 * 64 * 2
    ]


@pytest.mark.parametrize("name", ["model.onnx", "model.onnxruntime.onnx"])
@pytest.mark.parametrize(("family", "options"), [("llama", {}), VARIANTS["int8"]], ids=["float32", "int8"])
def test_a_tied_table_is_stored_once(bundle, name, family, options):
    tensors = onnx.load(bundle(family, **options) / name).graph.initializer
    assert len([t for t in tensors if VOCAB in t.dims and np.prod(t.dims) == VOCAB * 64]) == 1


def test_searching_and_calibrating_each_reduce_the_error():
    torch.manual_seed(0)
    weight, inputs = torch.randn(96, 192), torch.randn(2000, 24) @ torch.randn(24, 192) + 0.3 * torch.randn(2000, 192)

    def error(quantized):
        restored = torch.empty_like(weight)
        quantized.write_to(restored)
        assert quantized.scales.min() > 0
        assert -8 <= quantized.values.min() <= quantized.values.max() <= 7
        return (inputs[1000:] @ (restored - weight).T).square().mean()

    scales = weight.view(96, 3, 64).abs().amax(-1) / 7
    plain = rounding.Quantized((weight / scales.repeat_interleave(64, 1)).round().to(torch.int8), scales, 4)
    searched = rounding.to_nearest(weight, 4, 64)
    calibrated = rounding.with_compensation(weight, 4, 64, rounding.Inputs.of(inputs[:1000]))
    assert error(calibrated) < 0.5 * error(searched)
    assert error(searched) < 0.9 * error(plain)


def test_calibration_takes_the_users_text(checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("Too short.", "utf-16")
    with pytest.raises(QsampleError, match=r"text\.txt has 10 tokens"):
        export(checkpoint("gpt2"), tmp_path / "out", quantize="int4", calibration=tmp_path / "text.txt")
    (tmp_path / "text.txt").write_text("Long enough, when it is said many times over. " * 20, "utf-16")
    out = export(checkpoint("gpt2"), tmp_path / "out", quantize="int4", calibration=tmp_path / "text.txt")
    assert json.loads((out / "qsample.json").read_text())["options"]["calibration"] == "text.txt"


def test_gemma_in_float16_is_refused_with_the_type_to_use(checkpoint, tmp_path):
    with pytest.raises(QsampleError, match="overflows in float16: use --dtype float32 or bfloat16"):
        export(checkpoint("gemma3"), tmp_path / "out", dtype="float16")


def test_any_model_that_overflows_in_float16_is_refused(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("llama"), tmp_path / "loud") / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.0.mlp.down_proj.weight"] *= 60000
    save_file(tensors, path)
    with pytest.raises(QsampleError, match="overflows in float16: use --dtype bfloat16"):
        export(path.parent, tmp_path / "out", dtype="float16")


def test_in_int8_a_tied_model_is_close_to_the_source_and_the_same_in_any_batch(checkpoint, bundle):
    path = bundle("llama", quantize="int8")
    ids = np.random.default_rng(0).integers(4, NUM_VALID, (5, 24))
    expected = eager_logprobs(checkpoint("llama"), ids)
    assert 1e-4 < largest_error(Graph(path, "onnxruntime"), ids, expected, [20, 1, 1]) < 0.4
    together, alone = (
        Graph(path, "onnxruntime")(len(rows), input_ids=rows, num_tokens=24, logprobs=True)["top_logprobs"][0]
        for rows in (ids, ids[:1])
    )
    np.testing.assert_array_equal(together, alone)


def test_in_int8_nan_still_fails_the_request(bundle):
    """Rounding activations to integers must not turn NaN into a number."""
    llm = LLM(bundle("scripted", quantize="int8"))
    failed, beside = llm.generate([[4, PIECES.index("C"), 4], [4]])
    assert (failed.finish_reason, beside.token_ids) == ("error", [5, 9])


def test_a_coarse_head_has_the_precise_heads_best_logits(bundle):
    family, options = VARIANTS["int4 in float16, coarse head"]
    batch = Batch("onnxruntime", Bundle(bundle(family, **options)), Setup(1, logits=True))
    logits = batch.run(range(1), [[5, 6, 7]])["logits"][0, 0]
    # Logits are a linear function of 64 hidden features. The precise ones must fit the checkpoint's table better.
    table = load_file(find_source(Bundle(bundle(family, **options)).manifest.source).folder / "model.safetensors")
    table = table["model.embed_tokens.weight"].numpy()
    errors = np.abs(table @ np.linalg.lstsq(table, logits)[0] - logits)[np.argsort(-logits)]
    assert errors[:24].mean() < 0.6 * errors[40:].mean()


@pytest.mark.parametrize("vocab", [20, 5000, 8192])
def test_the_candidates_for_rescoring_are_the_best_scores(vocab):
    scores = np.random.default_rng(0).standard_normal((3, vocab), np.float32)
    scores[0, :15] += 9  # many in one group
    rows = ir.val("rows", ir.DataType.FLOAT, ir.Shape(["B", vocab]))
    graph = ir.Graph([rows], [], nodes=[], opset_imports={"": 24}, name="candidates")
    graph.outputs.append(coarse_head._candidates(Builder(graph), rows, vocab))
    session = ort.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    np.testing.assert_array_equal(session.run(None, {"rows": scores})[0], np.argsort(-scores)[:, :32])


def test_a_coarse_head_that_would_do_nothing_is_refused(tmp_path):
    with pytest.raises(QsampleError, match="coarse_head applies only with --quantize"):
        export("smollm2", tmp_path / "out", coarse_head=True)

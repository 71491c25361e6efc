"""Bundles of quantized checkpoints, and of adapters on them."""

import json

import numpy as np
import onnx_ir as ir
import peft
import pytest
import torch

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.bundle import Bundle
from qsample.exporter import source
from qsample.exporter.checkpoints import awq
from qsample.store.checkpoint import find
from qsample.store.sources import find_source, remember, source_of
from qsample.verify.checks import LIMITS
from qsample.verify.dequantizing import dequantized
from tests.quantized.stored import changed, converted, divergence, loaded, logits_of, run_bundle
from tests.quantized.write_checkpoints import IDS, WRITTEN
from tests.verify.test_verify import verify

pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint is")
KL = LIMITS["int8"].kl / 10


@pytest.mark.parametrize(("name", "precision"), [("gptq-v1", "int4"), ("gptq-v2", "int8")])
def test_zero_points_reach_every_default_graph(name, precision, tmp_path):
    for target, backends in {"onnxruntime": ["native", "onnxruntime"], "portable": ["onnxruntime"]}.items():
        bundle = Bundle(export(WRITTEN / name, tmp_path / target, target=target))
        assert (bundle.manifest.options.quantize, bundle.manifest.weights.kept) == (precision, 7)
        for backend in backends:
            assert divergence(name, run_bundle(bundle, backend)) < KL
    assert not any("tensorrt" in runtime for runtime in bundle.manifest.graph_details["portable"].requires)
    nodes = [node for node in ir.load(bundle.graph("portable")).graph if node.op_type == "DequantizeLinear"]
    assert {node.inputs[2].dtype.name for node in nodes} == {precision.upper()}


def test_a_gguf_file_runs_as_it_is_named():
    path = WRITTEN / "gguf-q4_0" / "model.gguf"
    llm = LLM(path)
    manifest = llm._runner.bundle.manifest
    assert (manifest.options.targets, manifest.weights.scheme) == (("onnxruntime",), "GGUF Q4_0")
    assert manifest.source.model == "./model.gguf"
    (output,) = llm.generate([IDS], SamplingParams(temperature=0, max_tokens=1))
    assert output.token_ids == [np.load(path.with_name("logits.npy"))[-1].argmax()]
    assert divergence("gguf-q4_0", run_bundle(llm._runner.bundle, "native")) < KL
    assert divergence("gguf-q4_0", run_bundle(llm._runner.bundle, "torch")) < 1e-6


def test_a_wrong_reader_passes_the_exports_check_and_fails_verify(tmp_path, monkeypatch):
    assert verify(export(WRITTEN / "awq", tmp_path / "right"), "--tokens", "16").exit_code == 0
    monkeypatch.setattr(awq, "_fields", lambda words: awq.signed(awq.unpack(words, 4), 4))
    result = verify(export(WRITTEN / "awq", tmp_path / "wrong"), "--tokens", "16", "--json")
    checks = [check for check in json.loads(result.stdout)["checks"] if "KL" in check["name"]]
    assert (result.exit_code, [check["at_most"] for check in checks]) == (1, [LIMITS["int8"].kl] * 2)
    assert all(check["value"] > 1 for check in checks)


def adapter_on(name, folder):
    """Save a LoRA of a checkpoint's queries and values, and return the logits of PEFT's unmerged model."""
    checkpoint = find(WRITTEN / name)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(source.load_model(checkpoint, "float32", dequantized(checkpoint)), config)
    adapted.peft_config["default"].base_model_name_or_path = str(WRITTEN / name)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return logits_of(adapted).detach()


def kl(expected, found):
    expected, found = (torch.as_tensor(each).log_softmax(-1) for each in (expected, found))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize(("name", "kept"), [("bitsandbytes-nf4", 0), ("awq", 5), ("gguf-q4_0", 6)])
def test_an_adapter_is_merged_and_the_other_matrices_are_kept(name, kept, tmp_path):
    expected = adapter_on(name, tmp_path)
    with pytest.warns(UserWarning, match=r"layers that the adapter changes \(2 matrices\)"):
        model, _, weights = converted(find(tmp_path))
    assert weights.kept == kept
    assert kl(expected, logits_of(model)) < KL < kl(expected, logits_of(loaded(WRITTEN / name))) / 10


def test_an_adapter_leaves_alone_what_the_checkpoint_kept_in_floats(tmp_path):
    name = "model.layers.0.mlp.up_proj"
    floats = {f"{name}.weight": loaded(WRITTEN / "awq").get_parameter(f"{name}.weight")}
    base = changed("awq", tmp_path / "base", lambda own: {k: x for k, x in own.items() if name not in k} | floats)
    adapter_on("awq", tmp_path / "lora")
    weights = converted(find(tmp_path / "lora", base=str(base)))[2]
    assert (weights.kept, weights.rounded) == (4, 2)


def test_base_names_another_base_and_the_bundle_finds_it_again(tmp_path):
    expected, settings = adapter_on("awq", tmp_path / "lora"), tmp_path / "lora" / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": "/gone"}))
    with pytest.raises(QsampleError, match="which --base overrides"):
        export(tmp_path / "lora", tmp_path / "out")
    bundle = Bundle(export(tmp_path / "lora", tmp_path / "out", base=WRITTEN / "awq"))
    assert kl(expected, run_bundle(bundle, "native")) < KL
    assert str(WRITTEN) not in (bundle.path / "qsample.json").read_text()
    assert find_source(bundle.manifest.source).folder == WRITTEN / "awq"
    assert (
        verify(bundle.path, "--tokens", "16", "--source", tmp_path / "lora", "--base", WRITTEN / "awq").exit_code == 0
    )

    remember(on_gguf := find(tmp_path / "lora", base=str(WRITTEN / "gguf-q4_0" / "model.gguf")))
    assert find_source(source_of(on_gguf, None)).gguf.paths == on_gguf.gguf.paths
    assert source.load_tokenizer(on_gguf).eos_token == "</s>"


def test_base_needs_an_adapter(tmp_path):
    with pytest.raises(QsampleError, match="base is for an adapter"):
        export(WRITTEN / "awq", tmp_path, base=WRITTEN / "gptq-v1")

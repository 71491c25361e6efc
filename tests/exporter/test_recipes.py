import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.exporter.reference import expectation
from qsample.exporter.targets import onnxruntime
from qsample.store import recipe
from tests.checkpoints import FAMILIES


def test_every_tested_family_has_a_recipe():
    assert [kind for kind, _ in FAMILIES.values() if not recipe.for_family(kind).model_types] == []
    assert recipe.aliases()["gemma-2-2b"].hub_id == "google/gemma-2-2b"


def test_the_gemma_alias_exports_from_the_hub_cache(checkpoint, bundle, tmp_path):
    repository, commit = tmp_path / "hub" / "models--google--gemma-3-270m-it", "0" * 40
    snapshot = shutil.copytree(checkpoint("gemma3"), repository / "snapshots" / commit)
    (snapshot / "LICENSE").write_text("Terms")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "qsample", "export", "--model", "gemma"]
    result = subprocess.run(command, env=offline, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "gemma-qsample\n", result.stderr
    assert "tracing the model" in result.stderr

    out, params = tmp_path / "gemma-qsample", SamplingParams(seed=1, max_tokens=20)
    source = json.loads((out / "qsample.json").read_text())["source"]
    assert (source["model"], source["revision"], (out / "LICENSE").read_text()) == (
        "google/gemma-3-270m-it",
        commit,
        "Terms",
    )
    assert LLM(out).generate("Hello", params) == LLM(bundle("gemma3")).generate("Hello", params)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_contxt = 5", "unknown key 'max_contxt'; did you mean 'max_context'"),
        ("[defaults]\nseed = 1", "unknown key in .defaults. 'seed'"),
        ("[defaults]\ntop_p = 3", "top_p must be between"),
        ('dtype = "half"', "must be one of"),
        ('unsafe_dtypes = "float16"', "Expected `array`, got `str`.*unsafe_dtypes"),
        ("\nhub_id = ", "line 2|end of document"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(QsampleError, match=rf"mine\.toml: .*({message})"):
        export("anything", tmp_path / "out", recipe=tmp_path / "mine.toml")


def test_an_architecture_with_no_recipe_is_tried_and_takes_the_users_own(checkpoint, tmp_path):
    (tmp_path / "mine.toml").write_bytes("max_context = 32\r\n[defaults]\r\nmax_tokens = 3\r\n".encode("utf-8-sig"))
    out = export(checkpoint("olmo2"), tmp_path / "out", recipe=tmp_path / "mine.toml")
    assert json.loads((out / "qsample.json").read_text())["max_context"] == 32
    assert len(LLM(out).generate("a", SamplingParams(ignore_eos=True))[0].token_ids) == 3


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("mamba", "mamba cannot be exported: it has no attention layer"),
        ("jamba", "jamba cannot be exported: its .* layers remember earlier tokens"),
        ("falcon", "falcon cannot be exported: it tells positions by a bias"),
        ("t5", "not a decoder-only"),
    ],
)
def test_an_architecture_that_cannot_work_is_refused_by_name(tmp_path, kind, message):
    settings = {"alibi": True} if kind == "falcon" else {}
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").touch()
    with pytest.raises(QsampleError, match=message):
        export(tmp_path / "model", tmp_path / "out")


def test_a_context_past_the_switch_of_long_rope_is_refused(checkpoint, tmp_path):
    with pytest.raises(QsampleError, match=r"at most 64 \(where its RoPE switches"):
        export(checkpoint("phi3"), tmp_path / "out", max_context=65)


def test_an_export_that_disagrees_with_its_source_writes_nothing(checkpoint, tmp_path, monkeypatch):
    real = onnxruntime.group_attention

    def forgetting_the_window(model):
        for node in model.graph:
            node.metadata_props["qsample.window"] = "0"
        return real(model)

    monkeypatch.setattr(onnxruntime, "group_attention", forgetting_the_window)
    with pytest.raises(QsampleError, match=r"model\.onnxruntime\.onnx disagrees with the source model"):
        export(checkpoint("mistral"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss", "qwen3-next", "long-llama4"])
def test_a_half_precision_mixture_is_compared_with_float32_arithmetic(checkpoint, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family), dtype="float16")
    found = expectation(model, 200, 64, past_window=False)
    assert model.dtype == torch.float16
    assert found.logprobs == pytest.approx(expectation(model.float(), 200, 64, past_window=False).logprobs, abs=1e-5)

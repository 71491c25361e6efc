"""A bundle holds no path of the machine that made it, and that machine still finds its source."""

import json
import os
import shutil
import sys
from pathlib import Path

import onnx
import pytest

import qsample
from qsample.bundle import Bundle
from tests.exporter.test_adapters import train
from tests.exporter.test_attach import bigram_model
from tests.exporter.test_checkpoints import PROSE
from tests.store.test_hub import cli, edit_manifest, files_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def files_with_paths(folder, *paths):
    paths = [os.fsencode(path) for path in (*paths, sys.prefix, Path(qsample.__file__).parent)]
    return [name for name, content in files_of(folder).items() if any(path in content for path in paths)]


def test_a_bundle_of_a_fine_tune_holds_no_path_and_verify_still_finds_it(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    base, adapter = shutil.copytree(checkpoint("llama"), tmp_path / "base"), tmp_path / "tuned"
    train(base, adapter)
    (base / "README.md").write_text("A fine-tuned version of [/mnt/first](https://huggingface.co//mnt/first).")
    (tmp_path / "mine.toml").write_text("max_context = 64")
    (tmp_path / "text.txt").write_text(PROSE.read_text()[:600])
    assert os.fsencode(base) in (adapter / "README.md").read_bytes()
    options = {
        "target": "onnxruntime",
        "recipe": tmp_path / "mine.toml",
        "quantize": "int8",
        "calibration": tmp_path / "text.txt",
    }
    out = qsample.export(adapter, tmp_path / "out", **options)
    assert files_with_paths(out, tmp_path, "/mnt/first") == []
    assert Bundle(out).manifest.source.model == "./tuned"

    command = ["verify", "--model", out.rename(tmp_path / "moved"), "--tokens", 32, "--json"]
    report = json.loads(cli(*command).stdout)
    assert report["passed"]
    shutil.rmtree(tmp_path / "state")
    assert "--source" in cli(*command).stderr
    assert json.loads(cli(*command, "--source", adapter).stdout) == report


def test_a_graph_for_a_device_holds_no_path(bundle, shared):
    assert files_with_paths(bundle("llama", target="cuda", speculative_tokens=4), shared) == []


@pytest.mark.parametrize("has_config", [False, True])
def test_an_attached_bundle_holds_no_path(tmp_path, has_config):
    model = onnx.load(path := bigram_model(tmp_path, {"logits": 300}, opset=18), load_external_data=False)
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "{tmp_path}/model.py"')
    onnx.save(model, path)
    if has_config:
        (tmp_path / "config.json").write_text("{}")
    assert cli("attach", path, "-o", tmp_path / "out").exit_code == 0
    assert files_with_paths(tmp_path / "out", tmp_path) == []


def test_the_path_in_an_older_bundle_is_used_and_is_not_passed_on(bundle, checkpoint, tmp_path):
    older = shutil.copytree(bundle("llama"), tmp_path / "older")
    edit_manifest(older, lambda manifest: manifest["source"].update(model=str(checkpoint("llama")), folder_key=None))
    assert cli("verify", "--model", older, "--tokens", 16).exit_code == 0
    qsample.AutoModelForCausalLM.from_pretrained(older).save_pretrained(tmp_path / "saved")
    assert files_with_paths(tmp_path / "saved", checkpoint("llama")) == []

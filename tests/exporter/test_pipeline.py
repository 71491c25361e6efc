import json
import shutil
import signal
import subprocess
import sys

import httpx2
import huggingface_hub
import pytest

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, export, export_sampler
from qsample.exporter import build_sampler


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_export_leaves_things_as_they_were(tmp_path, monkeypatch, exists):
    before = contents(export_sampler(4, tmp_path / "out")) if exists else None

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(build_sampler, "write_manifest", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export_sampler(8, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"] * exists
    assert not exists or contents(tmp_path / "out") == before


def test_a_killed_export_harms_nothing_and_the_next_one_cleans_up(tmp_path):
    before = contents(export_sampler(4, tmp_path / "out"))
    script = (
        "import os, sys, qsample; from qsample.exporter import build_sampler;"
        "build_sampler.write_manifest = lambda *_: os.kill(os.getpid(), 9); qsample.export_sampler(8, sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"]).returncode == -signal.SIGKILL
    assert contents(tmp_path / "out") == before
    export_sampler(8, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_replacing_a_bundle_keeps_the_users_files_and_drops_a_stale_plan(tmp_path):
    out = export_sampler(4, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    (out / "model.plan").write_text("stale")
    assert LogitsSampler(export_sampler(8, out)).vocab_size == 8
    assert (out / "notes.txt").read_text() == "mine"
    assert not (out / "model.plan").exists()


def test_a_folder_that_is_not_a_bundle_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(QsampleError, match="not empty and is not a bundle"):
        export_sampler(4, tmp_path)
    assert contents(tmp_path) == {"thesis.tex": b"years of work"}


def hub_answers(monkeypatch, kind, status):
    def refuse(*_, **__):
        raise kind("refused", response=httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1")))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)


def test_a_gated_checkpoint_gets_the_steps_to_gain_access(tmp_path, monkeypatch):
    hub_answers(monkeypatch, huggingface_hub.errors.GatedRepoError, 401)
    with pytest.raises(QsampleError, match=r"(?s)gated.*huggingface.co/google/gemma-3-270m-it.*hf auth login"):
        export("gemma", tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["nobody/nothing", "./no/such/folder"])
def test_an_unknown_model_is_named_with_the_aliases(tmp_path, monkeypatch, name):
    hub_answers(monkeypatch, huggingface_hub.errors.RepositoryNotFoundError, 404)
    with pytest.raises(QsampleError, match=f"unknown model '{name}'.*smollm2"):
        export(name, tmp_path / "out")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no .safetensors weights"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut short"), "cannot load"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        (lambda f: edit_config(f, model_type="homemade"), "no architecture 'homemade'"),
        (lambda f: edit_config(f, num_hidden_layers=5), "lacks 9 of its weights"),
        (lambda f: (f / "generation_config.json").write_text('{"top_p": 7}'), "generation_config.json: top_p"),
    ],
)
def test_a_broken_checkpoint_is_refused(checkpoint, tmp_path, spoil, message):
    spoil(shutil.copytree(checkpoint("llama"), tmp_path / "model"))
    with pytest.raises(QsampleError, match=message):
        export(tmp_path / "model", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_context_past_the_models_limit_is_refused(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="max_context must be at most 640"):
        export(checkpoint("llama"), tmp_path / "out", max_context=641)


def test_a_checkpoint_without_a_tokenizer_is_cached_on_first_use_and_takes_ids(checkpoint, tmp_path, capsys):
    folder = shutil.copytree(checkpoint("scripted"), tmp_path / "bare", ignore=shutil.ignore_patterns("tok*", "chat*"))
    LLM(folder)
    assert "Exporting" in capsys.readouterr().err
    llm = LLM(folder)
    assert "Exporting" not in capsys.readouterr().err
    assert llm.generate([[4]], SamplingParams(max_tokens=5))[0].token_ids == [5, 9]
    with pytest.raises(ValueError, match="token ids only"):
        llm.generate("text")

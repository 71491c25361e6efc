"""Writing over a bundle replaces only the files that its manifest lists, unchanged."""

import json
import shutil
from pathlib import Path

import pytest

from qsample import AutoModelForCausalLM, QsampleError, export, export_sampler
from qsample.bundle import Bundle
from tests.exporter.test_attach import bigram_model
from tests.store.test_hub import cli, edit_manifest, files_of

SPLIT = Path(__file__).parents[1] / "stored" / "format-2-split"


@pytest.fixture(scope="module")
def model(bundle):
    return AutoModelForCausalLM.from_pretrained(bundle("llama"))


@pytest.fixture
def split(tmp_path):
    return shutil.copytree(SPLIT, tmp_path / "split")


@pytest.mark.parametrize(
    "content", ['{"samples": 3}', '{"files": {"tokenizer.json": {}}}', "[", '{"format_version": 9}']
)
def test_another_programs_qsample_json_is_left_alone(checkpoint, model, tmp_path, content):
    (out := tmp_path / "out").mkdir()
    (out / "qsample.json").write_text(content)
    (out / "tokenizer.json").write_text("theirs")
    before = files_of(out)
    for write in (lambda: export(checkpoint("llama"), out), lambda: export_sampler(4, out)):
        with pytest.raises(QsampleError, match="left alone"):
            write()
    with pytest.raises(QsampleError, match="left alone"):
        model.save_pretrained(out)
    assert "left alone" in cli("attach", bigram_model(tmp_path, {"logits": 300}), "-o", out).stderr
    assert files_of(out) == before


def test_a_file_that_was_added_to_a_rank_is_kept(split, sampler_bundle):
    for name in ("rank0/notes.txt", "rank1/model.plan", "rank9/qsample.json"):
        (split / name).parent.mkdir(exist_ok=True)
        (split / name).write_text("added")
    split.chmod(0o700)
    export_sampler(4, split)
    assert files_of(split).keys() - files_of(sampler_bundle(4)).keys() == {"rank0/notes.txt", "rank9/qsample.json"}
    assert ((split / "rank0/notes.txt").read_text(), split.stat().st_mode & 0o777) == ("added", 0o700)


@pytest.mark.parametrize("name", ["chat_template.jinja", "rank2/model.native.onnx"])
def test_an_edited_file_stops_an_export_before_it_starts(split, name):
    (split / name).write_text("edited")
    before = files_of(split)
    with pytest.raises(QsampleError, match=f"{name} in .* would lose it"):
        export("./no-such-model", split)
    assert files_of(split) == before


def test_an_added_file_is_not_written_over(model, sampler_bundle, tmp_path):
    out = shutil.copytree(sampler_bundle(4), tmp_path / "out")
    (out / "chat_template.jinja").write_text("mine")
    before = files_of(out)
    with pytest.raises(QsampleError, match=r"chat_template\.jinja in .* would lose it"):
        model.save_pretrained(out)
    assert files_of(out) == before


def test_edited_defaults_are_the_users_and_an_edited_context_is_only_damage(model, bundle, tmp_path):
    out = shutil.copytree(bundle("llama"), tmp_path / "out")
    edit_manifest(out, lambda manifest: manifest.update(max_context=4096))
    model.save_pretrained(out)
    model.save_pretrained(out)
    assert Bundle(out).manifest.max_context == 640
    edit_manifest(out, lambda manifest: manifest["generation"].update(defaults={"top_k": 3}))
    with pytest.raises(QsampleError, match=r"qsample\.json in .* would lose it"):
        model.save_pretrained(out)
    assert json.loads((out / "qsample.json").read_text())["generation"]["defaults"] == {"top_k": 3}


@pytest.mark.parametrize("name", ["config.pbtxt", "1/bundle/chat_template.jinja"])
def test_an_edit_in_a_triton_repository_is_not_written_over(bundle, tmp_path, name):
    command = ["triton", "--model", bundle("llama"), "-o", tmp_path]
    assert cli(*command).exit_code == 0
    with (tmp_path / "qsample" / name).open("a") as file:
        file.write("# mine\n")
    before = files_of(tmp_path)
    assert f"{name} in" in cli(*command).stderr
    assert files_of(tmp_path) == before


def test_a_triton_repository_takes_plans_but_no_notes_and_keeps_its_own(split, bundle, tmp_path):
    for name in ("rank0/model.plan", "diary.txt"):
        (split / name).write_text("added")
    assert cli("triton", "--model", split, "-o", tmp_path).exit_code == 0
    copy = tmp_path / "qsample" / "1" / "bundle"
    assert files_of(split).keys() ^ files_of(copy).keys() == {"diary.txt"}
    (copy / "rank0/notes.txt").write_text("mine")
    assert cli("triton", "--model", bundle("llama"), "-o", tmp_path).exit_code == 0
    assert files_of(copy).keys() ^ files_of(bundle("llama")).keys() == {"rank0/notes.txt"}

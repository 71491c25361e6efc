import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import yaml
from click.testing import CliRunner
from huggingface_hub import constants

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.bundle import Bundle, write_manifest
from qsample.cli import main
from qsample.exporter import pipeline
from qsample.store.locate import locate
from tests.hub import commit_id, stand_in_hub
from tests.test_bundle import flip_a_bit, model_holding, with_graph

REPO = "tester/tiny"
KEY = ("model", REPO)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("QSAMPLE_CACHE", str(tmp_path / "cache"))
    with stand_in_hub() as hub:
        yield hub


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle("llama"), tmp_path / "copy")


@pytest.fixture
def exports(bundle, monkeypatch):
    """Stands in for the export, which is slow, and lists the options of each."""
    calls, ready = [], bundle("llama")

    def export(model, output, **options):
        calls.append(options)
        return shutil.copytree(ready, output)

    monkeypatch.setattr(pipeline, "export", export)
    return calls


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_manifest(folder, change):
    content = json.loads((folder / "qsample.json").read_text())
    change(content)
    (folder / "qsample.json").write_text(json.dumps(content))


def test_a_pushed_bundle_runs_by_its_id_without_torch_and_then_offline(hub, copy, llm, shared, monkeypatch, capsys):
    (copy / "model.plan").write_text("machine code")
    graph = copy / "model.onnxruntime.onnx"  # so small a model has its weights inline, and a real one does not
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="model.weights", size_threshold=30000)
    (copy / "LICENSE").write_text("terms")
    write_manifest(copy, Bundle(copy).manifest)
    (copy / "diary.txt").write_text("not listed")
    assert cli("push", "--model", copy, "tiny", "--private").stdout.strip() == f"{hub.url}/{REPO}"
    files = hub.repos[KEY]
    assert files.keys() ^ files_of(copy).keys() == {"model.plan", "diary.txt", "README.md", ".gitattributes"}
    assert (len(hub.commits), hub.private) == (1, {KEY})
    for private in (shared, sys.prefix, Path(__file__).parents[2] / "qsample"):
        assert [name for name, content in files.items() if os.fsencode(private) in content] == []

    script = (
        f"import sys, qsample; llm = qsample.LLM({REPO!r})\n"
        "print(llm.generate('Hi', qsample.SamplingParams(seed=1, max_tokens=8))[0].token_ids)\n"
        "assert not {'torch', 'transformers', 'onnx'} & sys.modules.keys()"
    )
    (expected,) = llm.generate("Hi", SamplingParams(seed=1, max_tokens=8))
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == expected.token_ids

    capsys.readouterr()
    folder = locate(REPO).path
    assert capsys.readouterr().err == ""
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (locate(REPO).path, hub.requests) == (folder, [])


def test_the_card_gives_the_licence_the_source_and_the_options(hub, copy):
    source = {"model": "owner/base", "revision": "a" * 40, "license": "mit"}
    edit_manifest(copy, lambda manifest: manifest["source"].update(source))
    cli("push", "--model", copy, REPO)
    _, front, body = hub.repos[KEY]["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(front).items() >= {"license": "mit", "base_model": "owner/base"}.items()
    assert f"qsample generate --model {REPO}" in body
    assert "| `dtype` | `` float32 `` |" in body
    assert locate(REPO).manifest.source.model == "owner/base"


def test_a_head_travels_with_its_bundle_and_goes_when_that_is_replaced(hub, copy, bundle):
    edit_manifest(shutil.copytree(bundle("llama"), copy / "mtp"), lambda manifest: manifest.update(kind="mtp"))
    edit_manifest(copy, lambda manifest: manifest["signature"]["outputs"][-1].update(name="hidden_states"))
    (copy / "NOTICE").write_text("of the first bundle")
    write_manifest(copy, Bundle(copy).manifest)
    cli("push", "--model", copy, REPO)
    first = locate(REPO).path
    assert files_of(first).keys() == files_of(copy).keys()

    hub.repos[KEY]["notes.md"] = b"added by hand"
    cli("push", "--model", bundle("scripted"), REPO)
    assert hub.repos[KEY].keys() ^ files_of(bundle("scripted")).keys() == {"notes.md", "README.md", ".gitattributes"}
    assert LLM(REPO).generate([7], SamplingParams(max_tokens=2))[0].token_ids == [10, 11]
    with pytest.raises(QsampleError, match="is a bundle already"):
        export(REPO, copy)


@pytest.mark.parametrize(
    ("held", "flags", "message"),
    [
        ({"config.json": b"{}", "model.safetensors": b""}, [], "something other than a bundle"),
        ({"qsample.json": b"{}", "model.safetensors": b""}, [], "something other than a bundle"),
        ({"README.md": b"---\nlicense: mit\n---\nMy work"}, [], "something other than a bundle"),
        ({}, ["--private"], "exists and is public"),
    ],
)
def test_a_repo_that_is_not_for_this_bundle_is_left_alone(hub, copy, held, flags, message):
    hub.repos[KEY] = dict(held)
    assert message in cli("push", "--model", copy, REPO, *flags).stderr
    assert hub.repos[KEY] == held


def test_a_push_that_fails_says_why_in_one_line_and_commits_nothing(hub, copy, monkeypatch):
    def reason():
        result = cli("push", "--model", copy, REPO)
        assert (result.exit_code, len(result.stderr.splitlines()), hub.commits) == (1, 1, [])
        return result.stderr

    hub.fail_commits = 1
    assert "do not have permission" in reason()
    flip_a_bit(copy / "tokenizer.json")
    assert "tokenizer.json does not match its checksum" in reason()
    hub.fail_everything, hub.failure_status = True, 401
    assert "does not accept your token" in reason()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot be reached" in reason()
    monkeypatch.delenv("HF_TOKEN")
    assert "not logged in" in reason()


def test_export_checks_the_repo_first_and_then_pushes(hub, exports, tmp_path):
    command = ["export", "--model", "any", "-o", tmp_path / "out", "--push-to-hub"]
    assert "OWNER/NAME" in cli(*command, "a/b/c").stderr
    assert exports == []
    hub.repos[KEY] = {"README.md": b"---\nlicense: mit\n---\n"}
    assert cli(*command, REPO).exit_code == 0
    assert "model.onnx" in hub.repos[KEY]


def test_a_download_brings_no_plan_and_no_path_of_this_machine(hub, copy):
    for name in ("model.plan", "model.plan.json", "MODEL.PLAN"):
        (copy / name).write_text("machine code")
    write_manifest(copy, Bundle(copy).manifest)
    hub.repos[KEY] = files_of(copy)
    found = locate(REPO)
    assert [name for name in files_of(found.path) if "plan" in name.lower()] == []
    assert found.manifest.source.model == "./checkpoint-llama"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: with_graph(f, model_holding("initializer", "../../secret")), "does not list"),
        (lambda f: edit_manifest(f, lambda m: m["files"].update({"../x": m["files"]["model.onnx"]})), "plain file"),
        (lambda f: flip_a_bit(f / "model.onnx"), "checksum"),
        (lambda f: (f / "model.onnx").unlink(), "cannot download model.onnx"),
    ],
)
def test_a_bad_download_is_refused_and_not_kept(hub, copy, tmp_path, spoil, message):
    spoil(copy)
    hub.repos[KEY] = files_of(copy)
    with pytest.raises(QsampleError, match=f"{REPO}.*{message}|{message}.*{REPO}"):
        locate(REPO)
    assert [path for path in (tmp_path / "cache").iterdir() if path.is_dir()] == []


def test_the_export_cache_is_keyed_by_revision_and_options(hub, exports, checkpoint, tmp_path):
    hub.repos[KEY] = files_of(checkpoint("llama"))
    plain = locate(REPO).path
    assert exports[0]["revision"] == commit_id(hub.repos[KEY])
    hub.requests.clear()
    assert locate(REPO, revision="main", dtype="float32", max_top_k=512, quantize=None).path == plain
    assert len(hub.requests) == 1

    text, folders = tmp_path / "text", {plain, locate(REPO, quantize="int8").path}
    for content in ("one", "two"):
        text.write_text(content)
        folders.add(locate(REPO, quantize="int8", calibration=text).path)
    hub.repos[KEY]["README.md"] = b"a new revision"
    assert len(folders | {locate(REPO).path}) == len(exports) == 5


FILL = """
import shutil, sys, time
from pathlib import Path
from qsample.exporter import pipeline
from qsample.store.locate import locate
from qsample.staging import staged_folder

checkpoint, ready, marks = map(Path, sys.argv[1:4])

def export(model, output, **_):
    with staged_folder(output) as folder:
        while len(list(marks.iterdir())) < 2:
            time.sleep(0.01)
        time.sleep(0.3)  # for the other to reach the lock
        shutil.copytree(ready, folder, dirs_exist_ok=True)
        print("exported")

pipeline.export = export
(marks / sys.argv[4]).touch()
print(locate(checkpoint).graph())
"""


def test_two_processes_that_fill_the_cache_at_once_export_once(bundle, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("QSAMPLE_CACHE", str(tmp_path / "cache"))
    (marks := tmp_path / "marks").mkdir()
    command = [sys.executable, "-c", FILL, checkpoint("llama"), bundle("llama"), marks]
    children = [subprocess.Popen([*command, name], stdout=subprocess.PIPE, text=True) for name in "ab"]
    waited, filled = sorted((child.communicate(timeout=120)[0].splitlines() for child in children), key=len)
    assert [child.returncode for child in children] == [0, 0]
    assert filled == ["exported", *waited]

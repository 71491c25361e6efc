import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import yaml
from click.testing import CliRunner
from huggingface_hub import constants

from qsample import LLM, AutoModelForCausalLM, QsampleError, SamplingParams, export
from qsample.bundle import Bundle, write_manifest
from qsample.cli import main
from qsample.exporter import pipeline
from qsample.signature import with_hidden_states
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


def test_a_download_writes_no_frames_into_a_log(hub, exports, checkpoint, capfd):
    hub.repos[KEY] = files_of(checkpoint("llama"))
    locate(REPO)
    assert "\r" not in capfd.readouterr().err


def test_a_head_travels_with_its_bundle_and_goes_when_that_is_replaced(hub, copy, bundle):
    manifest = Bundle(copy).manifest
    write_manifest(shutil.copytree(bundle("llama"), copy / "mtp"), replace(manifest, kind="mtp"))
    (copy / "NOTICE").write_text("of the first bundle")
    write_manifest(copy, replace(manifest, signature=with_hidden_states(manifest.signature, 64, as_input=False)))
    cli("push", "--model", copy, REPO)
    first = locate(REPO).path
    assert files_of(first).keys() == files_of(copy).keys()

    added = {"notes.md": b"added by hand", "mtp/notes.md": b"this too"}
    hub.repos[KEY] |= added
    cli("push", "--model", bundle("scripted"), REPO)
    assert hub.repos[KEY].keys() ^ files_of(bundle("scripted")).keys() == {*added, "README.md", ".gitattributes"}
    assert LLM(REPO).generate([7], SamplingParams(max_tokens=2))[0].token_ids == [10, 11]
    with pytest.raises(QsampleError, match="is a bundle already"):
        export(REPO, copy)


@pytest.mark.parametrize(
    ("held", "flags", "message"),
    [
        ({"config.json": b"{}", "model.safetensors": b""}, ["--public"], "something other than a bundle"),
        ({"qsample.json": b"{}", "model.safetensors": b""}, ["--public"], "something other than a bundle"),
        ({"qsample.json": b'{"files": ["mine"]}', "mine": b""}, ["--public"], "something other than a bundle"),
        ({"README.md": b"---\nlicense: mit\n---\nMy work"}, ["--public"], "something other than a bundle"),
        ({}, ["--private"], "exists and is public"),
        ({}, [], "exists and is public. To publish there, give --public"),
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
    assert ("give --public" in cli(*command, REPO).stderr, exports) == (True, [])
    assert cli(*command, REPO, "--public").exit_code == 0
    assert "model.onnx" in hub.repos[KEY]


@pytest.mark.parametrize(("flags", "word"), [([], "private"), (["--private"], "private"), (["--public"], "public")])
@pytest.mark.parametrize("command", ["push", "export"])
def test_a_push_is_private_unless_public_is_asked_for_and_says_which(hub, exports, copy, command, flags, word):
    arguments = [copy, REPO] if command == "push" else ["any", "-o", copy.with_name("out"), "--push-to-hub", REPO]
    result = cli(command, "--model", *arguments, *flags)
    assert (KEY in hub.private, result.stderr) == (word == "private", f"Pushed to {REPO}, which is {word}.\n")


def test_push_to_hub_is_private_unless_told_otherwise_and_never_opens_a_private_repo(hub, copy, capsys):
    model = AutoModelForCausalLM.from_pretrained(copy)
    model.push_to_hub(REPO)
    model.push_to_hub("tester/open", private=False)
    model.push_to_hub(REPO, private=False)
    assert hub.private == {KEY}
    assert [line.split()[-1] for line in capsys.readouterr().err.splitlines()] == ["private.", "public.", "private."]


def test_a_push_replaces_its_own_card_and_keeps_an_edited_one(hub, copy, sampler_bundle):
    cli("push", "--model", sampler_bundle(4), REPO)
    cli("push", "--model", copy, REPO)
    assert b"qsample generate" in hub.repos[KEY]["README.md"]
    card = hub.repos[KEY]["README.md"] = hub.repos[KEY]["README.md"] + b"My own results."
    assert "card was edited" in cli("push", "--model", sampler_bundle(4), REPO).stderr
    assert (hub.repos[KEY]["README.md"], len(hub.commits)) == (card, 3)


@pytest.mark.parametrize("was_listed", [True, False])
def test_a_push_does_not_write_over_a_template_that_was_edited_or_added(hub, copy, sampler_bundle, was_listed):
    cli("push", "--model", copy if was_listed else sampler_bundle(4), REPO)
    hub.repos[KEY]["chat_template.jinja"] = b"mine"
    assert f"chat_template.jinja in {REPO} is not as qsample wrote it" in cli("push", "--model", copy, REPO).stderr
    assert len(hub.commits) == 1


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


@pytest.mark.parametrize("is_published", [False, True])
def test_a_damaged_cache_entry_is_made_again(hub, exports, checkpoint, bundle, is_published, capsys):
    hub.repos[KEY] = files_of((bundle if is_published else checkpoint)("llama"))
    folder = locate(REPO).path
    whole = files_of(folder)
    for spoil in (
        lambda: flip_a_bit(folder / "model.native.onnx"),
        lambda: (folder / "tokenizer.json").unlink(),
        lambda: (folder / "qsample.json").write_text("{"),
        lambda: (folder / "qsample.json").unlink(),
    ):
        spoil()
        assert files_of(locate(REPO).path) == whole
        assert capsys.readouterr().err.count("again, since the cached copy is damaged") == 1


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

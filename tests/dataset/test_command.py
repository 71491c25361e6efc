import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import scipy.stats
from click.testing import CliRunner

from qsample import LLM, SamplingParams
from qsample.cli import main
from qsample.dataset import shards, uploads
from qsample.runtime.seeds import scattered
from tests.checkpoints import NUM_VALID
from tests.exporter.test_families import eager_logprobs
from tests.hub import stand_in_hub

TOTAL = 12000
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def arguments(bundle):
    def make(folder, *flags, total=TOTAL, model=None):
        common = ["--model", model or bundle("llama"), "-o", folder, "--max-tokens", 40, "--seed", 7]
        return list(map(str, ["dataset", *common, "--total-tokens", total, "--shard-tokens", "2e3", *flags]))

    return make


@pytest.fixture(scope="module")
def run(arguments):
    def run(*given, status=0, **named):
        result = CliRunner().invoke(main, arguments(*given, **named), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def rows(folder):
    return [row for path in sorted(folder.glob("data/*.parquet")) for row in pq.read_table(path).to_pylist()]


@pytest.fixture(scope="module")
def undisturbed(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    run(folder)
    return folder


@contextmanager
def started(arguments, **env):
    command = [sys.executable, "-m", "qsample", *arguments]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | env) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def wait_for(process, folder, shard_count):
    """Until the folder has that many shards, and some rows after them."""
    journal = folder / ".journal"
    while len(list(folder.glob("data/*.parquet"))) < shard_count or not (journal.exists() and journal.stat().st_size):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def test_it_is_the_shortest_run_of_seeded_samples_that_reaches_the_total(undisturbed, llm):
    found = rows(undisturbed)
    seeds = [scattered(7) + i for i in range(len(found))]
    done = llm.generate([[]] * len(seeds), [SamplingParams(seed=seed, max_tokens=40) for seed in seeds])
    assert found == [
        {"id": i, "seed": seeds[i], "temp": 1, "top_p": 1, "text": each.text, "tokens": len(each.token_ids)}
        | {"token_ids": each.token_ids, "finish_reason": each.finish_reason, "error": None}
        for i, each in enumerate(done)
    ]
    assert sum(row["tokens"] for row in found[:-1]) < TOTAL <= sum(row["tokens"] for row in found)
    assert {row["finish_reason"] for row in found} == {"stop", "length"}


def test_datasets_opens_the_folder_as_it_is(undisturbed, tmp_path):
    script = "import datasets, json, sys; print(json.dumps(datasets.load_dataset(sys.argv[1])['train'].to_list()))"
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, undisturbed], env=env)) == rows(
        undisturbed
    )
    assert '| model | `` "checkpoint-llama" `` |' in (undisturbed / "README.md").read_text()


def test_a_run_that_is_killed_interrupted_and_extended_holds_the_same_rows(arguments, run, undisturbed, tmp_path):
    run(tmp_path, "--slots", 3, total=300)
    for shard_count, how in ((1, signal.SIGKILL), (2, signal.SIGINT), (3, signal.SIGKILL), (4, signal.SIGKILL)):
        with started(arguments(tmp_path, "--slots", 4 + shard_count)) as process:
            wait_for(process, tmp_path, shard_count)
            process.suspend()
            assert "another job is writing" in run(tmp_path, status=1).output
            process.send_signal(how)
            process.resume()
            errors = process.communicate()[1]
        assert process.returncode == (130 if how == signal.SIGINT else -how)
        assert "Traceback" not in errors
        assert rows(tmp_path) == rows(undisturbed)[: len(rows(tmp_path))]
    with (tmp_path / ".journal").open("ab") as journal:
        journal.write(b'{"id": 9')
    run(tmp_path, "--slots", 1024)
    assert rows(tmp_path) == rows(undisturbed)


@pytest.mark.ray
def test_a_ray_cluster_that_loses_a_worker_gives_the_same_rows(arguments, undisturbed, tmp_path):
    folder, flags = tmp_path / "out", ["--ray", "local", "--workers", 2, "--slots", 8, "--threads", 1]
    with started(arguments(folder, *flags), HOME=str(tmp_path)) as process:
        wait_for(process, folder, 1)
        workers = [each for each in process.children(recursive=True) if each.name().startswith("ray::Drawer")]
        assert len(workers) == 2
        workers[0].kill()
        assert len(rows(folder)) < len(rows(undisturbed)) / 2
        errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert rows(folder) == rows(undisturbed)


def test_a_full_disk_stops_cleanly_and_loses_nothing(run, undisturbed, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetWriter, "write_table", full)
        assert "No space left" in run(tmp_path, status=1).output
    assert list((tmp_path / "data").iterdir()) == []
    monkeypatch.setattr("qsample.dataset.pools.LocalPool", None)  # the journal alone must be enough
    run(tmp_path, total=1000)
    assert 20 < len(rows(tmp_path)) < 40
    assert rows(tmp_path) == rows(undisturbed)[: len(rows(tmp_path))]


def test_first_tokens_follow_the_full_softmax_whatever_the_checkpoint_prefers(run, bundle, checkpoint, tmp_path):
    model = shutil.copytree(bundle("llama"), tmp_path / "model")
    manifest = json.loads((model / "qsample.json").read_text())
    manifest["generation"]["defaults"] = {"top_k": 5, "temperature": 0.3, "top_p": 0.5, "min_tokens": 1}
    (model / "qsample.json").write_text(json.dumps(manifest))
    assert len({done.token_ids[0] for done in LLM(model).generate([[]], SamplingParams(n=50, max_tokens=1))}) <= 5
    run(tmp_path / "out", "--max-tokens", 1, "--slots", 256, total=5000, model=model)
    counts = np.bincount([row["token_ids"][0] for row in rows(tmp_path / "out")], minlength=NUM_VALID)
    expected = np.exp(eager_logprobs(checkpoint("llama"), [[2]])[0, 0, :NUM_VALID])
    expected *= 5000 / expected.sum()
    pooled = [np.append(each[expected >= 5], each[expected < 5].sum()) for each in (counts, expected)]
    assert scipy.stats.chisquare(*pooled).pvalue > 1e-3


def test_what_would_mix_or_spoil_a_dataset_is_refused(run, bundle, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr("qsample.backends.host.free_memory", lambda: 9_700_000)
    message = run(undisturbed, "--top-p", 0.9, "--seed", 8, status=1).output
    assert "top_p was 1.0 and is now 0.9; seed was 7 and is now 8" in message
    assert "model was 'checkpoint-llama'" in run(undisturbed, model=bundle("scripted"), status=1).output
    assert "clip the distribution's tail" in run(tmp_path, model=STORED / "format-2-truncating", status=1).output
    assert "whole number" in run(tmp_path, total="1.5", status=2).output
    assert "9 slots would fit" in run(tmp_path / "big", "--slots", 11, "--backend", "onnxruntime", status=1).output
    (tmp_path / "mine.txt").touch()
    assert "is not a dataset" in run(tmp_path, status=1).output
    copy = shutil.copytree(undisturbed, tmp_path / "copy")
    sorted(copy.glob("data/*"))[1].unlink()
    assert "is missing" in run(copy, status=1).output
    sorted(copy.glob("data/*"))[0].write_bytes(b"PAR1")
    assert "is damaged" in run(copy, status=1).output


def test_a_job_keeps_the_context_and_the_cache_that_it_began_with(run, tmp_path):
    chosen = ["--max-context", 20, "--kv-cache", "int8"]
    run(tmp_path / "whole", *chosen, total=600)
    run(tmp_path / "resumed", *chosen, total=200)
    assert "kv_cache was 'int8' and is now" in run(tmp_path / "resumed", "--kv-cache", "float32", status=1).output
    run(tmp_path / "resumed", total=600)
    assert rows(tmp_path / "resumed") == rows(tmp_path / "whole")
    assert max(row["tokens"] for row in rows(tmp_path / "resumed")) == 19


def test_a_new_bundle_without_control_flow_is_exact_and_gives_the_same_rows(run, bundle, undisturbed, tmp_path):
    run(tmp_path, model=bundle("llama", no_control_flow=True), total=300)
    assert rows(tmp_path) == rows(undisturbed)[: len(rows(tmp_path))] != []


def test_a_log_gets_no_frames_of_the_progress_bar(run, tmp_path):
    assert run(tmp_path, total=300).stderr == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 4, "settings": []}', "has format version 4. Upgrade"),
        ('{"format_version": 3}', "is damaged: Object missing required field `settings`"),
        ('{"format_version": "3", "settings": {}}', "is damaged"),
        ("[", "is damaged"),
    ],
)
def test_a_damaged_or_newer_settings_file_is_refused(run, tmp_path, content, message):
    (tmp_path / "qsample-dataset.json").write_text(content)
    assert message in run(tmp_path, status=1).output


def test_prompts_are_taken_in_turn(run, bundle, llm, tmp_path):
    (path := tmp_path / "in.csv").write_text('id;Prompt\n1;"a;b"\n2;Hi\n')
    command = [
        "dataset",
        "--model",
        bundle("llama"),
        "-o",
        tmp_path / "out",
        "--input",
        path,
        "--chat",
        "--max-tokens",
        40,
        "--seed",
        7,
    ]
    assert "2 samples" in CliRunner().invoke(main, list(map(str, command))).stdout
    run(tmp_path / "out", "--input", path, "--chat", total=200)
    for row in rows(tmp_path / "out"):
        message = {"role": "user", "content": ["a;b", "Hi"][row["id"] % 2]}
        (done,) = llm.chat([message], SamplingParams(seed=row["seed"], max_tokens=40))
        assert (row["prompt_index"], row["token_ids"]) == (row["id"] % 2, done.token_ids)
    assert "prompts was" in run(tmp_path / "out", "--input", path, status=1).output


def test_failed_uploads_are_retried_and_never_stop_the_work(run, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "FIRST_WAIT", 0.01)
    push, key = ["--push-to-hub", "me/corpus"], ("dataset", "me/corpus")
    with stand_in_hub() as hub:
        hub.fail_everything = True
        assert "Run the same command again" in run(tmp_path / "a", *push, total=3000, status=1).output
        assert rows(tmp_path / "a") == rows(undisturbed)[: len(rows(tmp_path / "a"))] != []
        hub.fail_everything, hub.fail_commits = False, 2
        run(tmp_path / "a", *push, total=5000)
        files = [path for path in (tmp_path / "a").rglob("[!.]*") if path.is_file()]
        stored = {path.relative_to(tmp_path / "a").as_posix(): path.read_bytes() for path in files}
        assert hub.repos[key].items() > stored.items()
        run(tmp_path / "a", *push, total=5000)
        assert sorted(name for *_, added in hub.commits for name in added) == sorted(stored)
        commits = len(hub.commits)
        assert "holds another dataset" in run(tmp_path / "b", *push, "--seed", 1, total=10, status=1).output
        assert hub.repos[key].items() > stored.items()
        assert len(hub.commits) == commits


def test_a_dataset_is_private_unless_it_is_said_to_be_public(run, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "FIRST_WAIT", 0.01)
    with stand_in_hub() as hub:
        assert "me/a, which is private" in run(tmp_path / "a", "--push-to-hub", "me/a", total=10).stderr
        assert "me/b, which is public" in run(tmp_path / "b", "--push-to-hub", "me/b", "--public", total=10).stderr
        assert hub.private == {("dataset", "me/a")}
        commits = len(hub.commits)
        assert "give --public" in run(tmp_path / "b", "--push-to-hub", "me/b", total=200, status=1).output
        assert len(hub.commits) == commits


@pytest.mark.parametrize(("card", "status"), [(b"---\nlicense: mit\n---\n", 0), (b"---\nlicense: mit\n---\nMine", 1)])
def test_only_a_bare_card_is_written_over(run, tmp_path, monkeypatch, card, status):
    monkeypatch.setattr(uploads, "FIRST_WAIT", 0.01)
    with stand_in_hub() as hub:
        hub.repos["dataset", "me/corpus"] = {"README.md": card}
        run(tmp_path, "--push-to-hub", "me/corpus", "--public", total=10, status=status)
        assert (hub.repos["dataset", "me/corpus"]["README.md"] == card) == bool(status)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_folder_of_each_format_is_extended(tmp_path, version):
    folder = shutil.copytree(STORED / f"dataset-{version}", tmp_path / "dataset")
    before, journal = rows(folder), (folder / shards.JOURNAL).read_text().splitlines()
    command = ["dataset", "--model", STORED / "format-1", "-o", folder, "--max-tokens", 8, "--total-tokens", 200]
    assert CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False).exit_code == 0
    assert rows(folder)[: len(before) + len(journal)] == before + [json.loads(line) for line in journal]
    assert [row["id"] for row in rows(folder)] == list(range(len(rows(folder))))
    assert sum(row["tokens"] for row in rows(folder)) >= 200
    assert {"error" in row for row in rows(folder)} == {version > 1}

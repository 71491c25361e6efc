"""A job finishes, whatever one sample, the Hub or the cluster does."""

from dataclasses import replace

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

from qsample.backends.split.cluster import shares
from qsample.bundle import Bundle
from qsample.cli import main
from qsample.dataset import uploads
from qsample.dataset.card import card
from qsample.store.hub.card import model_card
from tests.backends.stand_ins import stand_in_gpu
from tests.dataset.test_command import rows
from tests.hub import stand_in_hub


@pytest.fixture
def run(bundle, tmp_path):
    def run(*flags, model=None):
        command = ["dataset", "--model", model or bundle("llama"), "-o", tmp_path / "out", "--max-tokens", 16, *flags]
        return CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)

    return run


def test_a_sample_that_fails_is_a_row_that_says_why(run, tmp_path):
    result = run("--regex", "[a-j]{8}[a-c]", "--no-repeat-ngram-size", 1, "--total-tokens", 300, "--max-failed", 0.9)
    failed = [row for row in rows(tmp_path / "out") if row["finish_reason"] == "error"]
    assert result.exit_code == 0 and f"{len(failed)} samples failed" in result.stderr
    assert {row["error"] for row in failed} == {"every token is forbidden"}
    assert {row["error"] for row in rows(tmp_path / "out") if row not in failed} == {None}


def test_it_stops_once_too_many_have_failed_and_can_be_told_to_go_on(run, tmp_path):
    hopeless = ["--regex", "aa", "--no-repeat-ngram-size", 1, "--total-tokens", 80]
    assert "51 of 51 samples have failed" in run(*hopeless).stderr
    assert run(*hopeless, "--max-failed", 0.9).exit_code == 0
    assert [row["id"] for row in rows(tmp_path / "out")] == list(range(80))


def test_a_thousand_shards_take_few_commits_and_the_rate_limit_is_waited_out(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    (tmp_path / "data").mkdir()
    shards = [tmp_path / f"data/{index}.parquet" for index in range(1000)]
    for path in [tmp_path / "qsample-dataset.json", tmp_path / "README.md", *shards]:
        path.write_text(path.name)
    with stand_in_hub() as hub:
        hub.fail_commits, hub.failure_status = 40, 429
        sender = uploads.Uploads(tmp_path, "me/corpus", private=False)
        for path in shards:
            sender.add(path)
        sender.finish()
    assert len(hub.repos["dataset", "me/corpus"]) == 1003
    assert len(hub.commits) < 15 and len(waits) >= 40


@pytest.mark.filterwarnings("error:running without TensorRT")
def test_with_defaults_it_uses_a_plan_that_was_compiled_with_defaults(run, bundle):
    with stand_in_gpu() as gpu:
        assert run("--total-tokens", 50, model=gpu.compiled(bundle("llama"))).exit_code == 0
    assert gpu.runs


@pytest.mark.parametrize("workers", [None, 1, 2, 3, 5, 7])
@pytest.mark.parametrize(
    "machines",
    [[{"CPU": 8, "GPU": 2}], [{"CPU": 1}, {"CPU": 1}], [{"CPU": 64}, {"CPU": 2, "GPU": 1}, {"CPU": 8, "GPU": 2}], [{}]],
    ids=str,
)
def test_every_ray_worker_has_a_place(machines, workers):
    workers, cpus, gpus = shares(machines, workers, uses_gpus=True)

    def room(machine):
        by_gpu = machine.get("GPU", 0) * int(1 / gpus) if gpus else workers
        return min(by_gpu, int(machine.get("CPU", 0) / cpus) if cpus else workers)

    assert sum(map(room, machines)) >= workers
    assert bool(gpus) == any("GPU" in machine for machine in machines)


@pytest.mark.parametrize("text", ["`` <b>x</b> ``", "` <i>a|b</i> ```", "a\\|<b>\n\n<b>"])
def test_a_users_text_stays_text_in_the_cards(bundle, text):
    manifest = Bundle(bundle("llama")).manifest
    manifest = replace(manifest, options=replace(manifest.options, calibration=text))
    for written in (card({"model": text, "seed": 0, "stop": [text]}, "*"), model_card(manifest, "me/model")):
        html = MarkdownIt("commonmark").enable("table").render(written)
        assert "&lt;" in html and "<b>" not in html and "<i>" not in html

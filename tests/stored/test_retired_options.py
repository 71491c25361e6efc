"""Bundles that were exported with `--tune throughput` or with the truncating sampler, and datasets begun on them.

Commit 8c53b4c wrote those of format 1 and drew their tokens, and commit cd72efc those of format 2.
"""

import json
import shutil

import pytest

from qsample import AutoModelForCausalLM
from qsample.bundle import Bundle, write_manifest
from qsample.bundle.earlier_formats import truncates
from qsample.store.locate import locate
from tests.dataset.test_command import rows
from tests.hub import stand_in_hub
from tests.store.test_hub import KEY, REPO, cli
from tests.stored.test_released import HERE, generate, run, stored_tokens

pytestmark = pytest.mark.parametrize("version", [1, 2])


def dataset(model, folder, *flags):
    return cli("dataset", "--model", HERE / model, "-o", folder, "--max-tokens", 8, "--total-tokens", 96, *flags)


def test_a_tuned_bundle_gives_its_tokens(version):
    tokens, _ = generate(f"format-{version}-tuned", "requests.jsonl", "--backend", "onnxruntime")
    assert tokens == stored_tokens(f"format-{version}-tuned")


def test_a_truncating_bundle_gives_its_tokens_and_says_which_were_truncated(version):
    name = f"format-{version}-truncating"
    result = run("generate", "--model", HERE / name, "--input", HERE / "requests.jsonl", "--json")
    done = list(map(json.loads, result.stdout.splitlines()))
    assert [each["token_ids"] for each in done] == stored_tokens(name)
    assert [each["truncated"] for each in done] == [False, True, False]
    assert "--max-top-k only" in result.stderr


def test_a_dataset_begun_on_a_tuned_bundle_goes_on_with_the_same_rows(version, tmp_path):
    folder = shutil.copytree(HERE / f"dataset-{version}-tuned", tmp_path / "dataset")
    expected = rows(folder)
    max(folder.glob("data/*")).unlink()
    assert 0 < len(rows(folder)) < len(expected)
    assert dataset(f"format-{version}-tuned", folder).exit_code == 0
    assert rows(folder) == expected


def test_a_dataset_notices_a_bundle_that_is_tuned_otherwise(version, tmp_path):
    tuned = shutil.copytree(HERE / f"dataset-{version}-tuned", tmp_path / "tuned")
    assert "tune was 'throughput' and is now 'latency'" in dataset("format-3", tuned).stderr
    assert dataset("format-3", tmp_path / "new").exit_code == 0
    assert "tune was 'latency' and is now 'throughput'" in dataset(f"format-{version}-tuned", tmp_path / "new").stderr


def test_a_dataset_takes_a_truncating_bundle_only_with_a_top_k_that_it_can_honour(version, tmp_path):
    name = f"format-{version}-truncating"
    for flags in ([], ["--top-k", 33]):
        assert "clip the distribution's tail" in dataset(name, tmp_path, *flags).stderr
    assert dataset(name, tmp_path, "--top-k", 32).exit_code == 0


@pytest.mark.parametrize(("kind", "tune"), [("tuned", "throughput"), ("truncating", "latency")])
def test_a_copy_of_an_old_bundle_is_still_tuned_or_truncating(version, kind, tune, tmp_path, monkeypatch):
    old = HERE / f"format-{version}-{kind}"
    AutoModelForCausalLM.from_pretrained(old).save_pretrained(tmp_path / "saved")
    write_manifest(shutil.copytree(old, tmp_path / "rewritten"), Bundle(old).manifest)
    monkeypatch.setenv("QSAMPLE_CACHE", str(tmp_path / "cache"))
    with stand_in_hub() as hub:
        run("push", "--model", old, REPO)
        downloaded = locate(REPO)
    assert f"| `coarse_head` | `` False `` |\n| `tune` | `` {tune} `` |" in hub.repos[KEY]["README.md"].decode()
    for copy in (Bundle(tmp_path / "saved"), Bundle(tmp_path / "rewritten"), downloaded):
        assert (copy.manifest.format_version, copy.manifest.retired_options) == (version, {"tune": tune})
        assert truncates(copy.manifest) == (kind == "truncating")

"""Bundles of each kind and a dataset folder, as released, still give the tokens that they gave then.

Commit 8c53b4c wrote the bundles and drew the tokens. In the manifests, `tiny-llama` replaces the checkpoint's path.
"""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from qsample.cli import main
from tests.stored import sampler_steps

HERE = Path(__file__).parent
BACKENDS = ["onnxruntime", pytest.param("openvino", marks=pytest.mark.openvino)]


def run(*command):
    result = CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def generate(name, requests, *options):
    result = run("generate", "--model", HERE / name, "--input", HERE / requests, "--json", *options)
    return [json.loads(line)["token_ids"] for line in result.stdout.splitlines()], result.stderr


def stored_tokens(name):
    return json.loads((HERE / f"{name}.json").read_text())


def test_int4():
    """On ONNX Runtime alone: quantized kernels differ between runtimes, and so did the tokens then."""
    tokens, _ = generate("format-1-int4", "requests.jsonl", "--backend", "onnxruntime")
    assert tokens == stored_tokens("format-1-int4")


@pytest.mark.parametrize("backend", BACKENDS)
def test_static_batch_size_and_prefill_length(backend):
    tokens, _ = generate("format-1-static", "requests.jsonl", "--backend", backend)
    assert tokens == stored_tokens("format-1-static")


@pytest.mark.parametrize("backend", BACKENDS)
def test_speculative(backend):
    tokens, report = generate("format-1-speculative", "repeating.jsonl", "--backend", backend, "--speculate", "lookup")
    assert tokens == stored_tokens("format-1-speculative")
    assert "drafted" in report
    assert "of 0 drafted" not in report


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_sampler_alone(backend):
    assert sampler_steps.draw(HERE / "format-1-sampler", backend) == stored_tokens("format-1-sampler")


def test_a_dataset_goes_on_with_the_rows_that_it_had_drawn(tmp_path):
    """The rows in the stored journal are dropped, and so must be drawn again."""
    folder = shutil.copytree(HERE / "dataset-1", tmp_path / "dataset")
    in_shard = pq.read_table(folder / "data").to_pylist()
    in_journal = [json.loads(line) for line in (folder / ".journal").read_text().splitlines()]
    (folder / ".journal").unlink()

    expected = in_shard + in_journal
    total = sum(row["tokens"] for row in expected)
    run("dataset", "--model", HERE / "format-1", "-o", folder, "--max-tokens", 8, "--total-tokens", total)
    assert pq.read_table(folder / "data").to_pylist() == expected

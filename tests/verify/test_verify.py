import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from qsample.bundle import Bundle, write_manifest
from qsample.cli import main
from qsample.runtime.batch import Batch


def verify(folder, *arguments):
    command = ["verify", "--model", str(folder), "--tokens", "128", *map(str, arguments)]
    return CliRunner().invoke(main, command, catch_exceptions=False)


def failures(result):
    return [check["name"] for check in json.loads(result.stdout)["checks"] if not check["passed"]]


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_a_sound_bundle_passes(bundle, backend):
    result = verify(bundle("gemma3"), "--backend", backend)
    assert result.exit_code == 0
    assert all(part in result.stdout for part in ("KL", "at length 64", "isolation", "TensorScatter", "PASSED"))


@pytest.fixture
def corrupted(bundle, tmp_path):
    folder = shutil.copytree(bundle("llama"), tmp_path / "bundle")
    inputs = json.loads((folder / "program.json").read_text())["inputs"]
    stored = next(each["stored"] for each in inputs if "down_proj" in each["name"])
    np.memmap(folder / stored["file"], np.float32, offset=stored["offset"], shape=8)[7] += 0.5
    return folder


def test_a_corrupted_weight_fails_by_its_checksum(corrupted):
    result = verify(corrupted)
    assert result.exit_code == 1
    assert "does not match its checksum" in result.stderr


def test_a_corrupted_weight_fails_by_its_effect(corrupted):
    write_manifest(corrupted, Bundle(corrupted).manifest)
    result = verify(corrupted, "--json")
    assert result.exit_code == 1
    assert {"128 tokens: largest logit error", "128 tokens: mean KL from the source"} <= set(failures(result))


def test_slots_that_leak_into_each_other_fail(bundle, monkeypatch):
    real = Batch.admit

    def leaky(self, slot, request):
        real(self, slot, request)
        self.arrays["seed"][:] = self.arrays["seed"][slot]

    monkeypatch.setattr(Batch, "admit", leaky)
    assert failures(verify(bundle("llama"), "--json")) == ["isolation: outputs changed by other slots"]


def test_the_source_and_the_text_can_be_given(bundle, checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("Twenty-five bytes of text")
    result = verify(bundle("llama"), "--json", "--text", tmp_path / "text.txt", "--source", checkpoint("olmo2"))
    assert "25 tokens: top-token agreement" in failures(result)

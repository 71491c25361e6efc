import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from qsample.bundle import FORMAT_VERSION
from qsample.cli import main

HERE = Path(__file__).parent


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_bundle_still_gives_its_tokens(version, backend):
    command = ["generate", "--model", HERE / f"format-{version}", "--input", HERE / "requests.jsonl", "--json"]
    result = CliRunner().invoke(main, [*map(str, command), "--backend", backend], catch_exceptions=False)
    tokens = [json.loads(line)["token_ids"] for line in result.stdout.splitlines()]
    assert tokens == json.loads((HERE / f"format-{version}.json").read_text())

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from qsample import SamplingParams, Transcriber
from qsample.backends.split import backend as split
from qsample.backends.split import places
from qsample.bundle import FORMAT_VERSION
from qsample.cli import main
from tests.processors import cases

HERE = Path(__file__).parent


ON_THE_CPU = [(version, "onnxruntime") for version in range(1, FORMAT_VERSION + 1)]


def generate(name, backend):
    command = ["generate", "--model", HERE / name, "--input", HERE / "requests.jsonl", "--json"]
    result = CliRunner().invoke(main, [*map(str, command), "--backend", backend], catch_exceptions=False)
    return [json.loads(line)["token_ids"] for line in result.stdout.splitlines()]


def stored_tokens(name):
    return json.loads((HERE / f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("version", "backend"), [*ON_THE_CPU, (3, "native"), pytest.param(1, "openvino", marks=pytest.mark.openvino)]
)
def test_a_stored_bundle_still_gives_its_tokens(version, backend):
    assert generate(f"format-{version}", backend) == stored_tokens(f"format-{version}")


@pytest.mark.parametrize("name", ["format-3-program", "format-3-program-hybrid"])
def test_a_stored_program_still_gives_its_tokens(name):
    assert generate(name, "native") == stored_tokens(name)


@pytest.mark.parametrize("backend", ["onnxruntime", "native"])
def test_stored_processors_still_give_their_tokens(backend):
    kinds = [{"extra": {"echo_penalty": 0.7}}, {"dry_multiplier": 0.8, "extra": {"echo_penalty": -1}}]
    assert cases.tokens(HERE / "format-3-processors", backend, kinds) == stored_tokens("format-3-processors")


@pytest.mark.parametrize("backend", ["onnxruntime", "native"])
def test_a_stored_split_bundle_gives_the_whole_ones_tokens(backend, monkeypatch):
    """Two stages of two shards. The tokens were drawn from the same checkpoint, exported whole."""
    monkeypatch.setattr(split, "Actors", lambda count, *_: places.Threads(count))
    assert generate("format-2-split", backend) == stored_tokens("format-2-split")


@pytest.mark.parametrize("backend", ["onnxruntime", "native"])
def test_a_stored_speech_bundle_still_gives_its_tokens(backend):
    rising_tone = np.float32(0.3 * np.sin(2 * np.pi * 440 * (np.arange(16000) / 16000) ** 2))
    transcriber = Transcriber(HERE / "format-2-speech", backend=backend)
    (transcript,) = transcriber.transcribe(rising_tone, SamplingParams(seed=1, max_tokens=16))
    assert [list(segment.token_ids) for segment in transcript.segments] == stored_tokens("format-2-speech")

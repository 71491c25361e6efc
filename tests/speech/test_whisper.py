"""Real whisper-tiny, on speech from espeak-ng."""

import copy
import functools
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import openai
import pytest
import torch
import transformers
from click.testing import CliRunner

from qsample import SamplingParams, Transcriber
from qsample.cli import main
from qsample.store.checkpoint import find
from qsample.store.locate import locate
from tests.server.process import NAME, official_client, serving
from tests.speech.recordings import FORMATS, PROSE, SENTENCES, encoded, samples_of, speak, word_error_rate, write

pytestmark = pytest.mark.system
GREEDY = SamplingParams(temperature=0)
LONG = 60  # seconds: whole windows, which are all that transformers takes without timestamps
SAID = "Good morning. Today we are going to talk about the weather."


@pytest.fixture(scope="module")
def whisper():
    return locate("whisper").path


@pytest.fixture(scope="module")
def transcriber(whisper):
    return Transcriber(whisper, slots=4)


@pytest.fixture(scope="module")
def hello(tmp_path_factory):
    return speak(SAID, tmp_path_factory.mktemp("audio") / "hello.wav")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Four short clips, of which the last is German, and then one that is longer than a window."""
    path = tmp_path_factory.mktemp("audio") / "clip.wav"
    texts = [(SENTENCES[0], "en-us"), (SENTENCES[1], "en-gb"), (" ".join(SENTENCES[2:4]), "en-us")]
    texts += [("Guten Morgen. Heute sprechen wir über das Wetter in der Stadt.", "de"), (PROSE, "en-us")]
    *short, long = (samples_of(speak(text, path, voice)) for text, voice in texts)
    assert max(map(len, short)) < 30 * 16000 and len(long) > LONG * 16000
    return [*short, long[: LONG * 16000]]


@functools.cache
def reference_model():
    """The model in transformers. It encodes a window once, though it is asked to for the language and for each mode."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(find("whisper").folder)
    encode, encoded_windows = model.model.encoder.forward, {}

    def forward(input_features, **options):
        if (key := input_features.numpy().tobytes()) not in encoded_windows:
            encoded_windows[key] = encode(input_features, **options)
        return copy.copy(encoded_windows[key])

    model.model.encoder.forward = forward
    return model


def reference_tokens(clip, timestamps):
    model, extractor, is_long = reference_model(), transformers.WhisperFeatureExtractor(), len(clip) > 480_000
    padding = "longest" if is_long else "max_length"
    features = extractor(
        clip, sampling_rate=16000, truncation=False, padding=padding, return_tensors="pt"
    ).input_features
    # transformers takes a long clip only with timestamps. Without them, its windows follow each other.
    windows = [features] if timestamps else features.split(3000, -1)
    with torch.no_grad():
        return [token for each in windows for token in model.generate(each, return_timestamps=timestamps)[0].tolist()]


def without_unfinished_starts(tokens):
    """transformers keeps the opening timestamp of a segment that the next window takes up again."""
    is_stamp = [token > 50363 for token in tokens]
    return [token for at, token in enumerate(tokens) if not (at and all(is_stamp[at - 1 : at + 2]) and is_stamp[at])]


@pytest.mark.parametrize("timestamps", [False, True])
def test_the_greedy_tokens_are_transformers_through_1_slot_and_4(whisper, transcriber, clips, timestamps):
    found = transcriber.transcribe(clips, GREEDY, timestamps=timestamps)
    for clip, transcript in zip(clips, found, strict=True):
        tokens = [token for segment in transcript.segments for token in segment.token_ids]
        assert tokens == without_unfinished_starts(reference_tokens(clip, timestamps))
    assert [each.language for each in found] == ["en", "en", "en", "de", "en"]
    assert found[-1].segments[-1].end > LONG - 10
    assert Transcriber(whisper, slots=1).transcribe(clips, GREEDY, timestamps=timestamps) == found


@pytest.mark.parametrize("level", [0, 1e-4, 1e-3, 1e-2, 0.1])
def test_silence_hiss_and_hum_give_no_text(transcriber, level):
    hiss = np.random.default_rng(0).normal(size=40 * 16000) * level
    hum = hiss / 10 + level * np.sin(np.arange(len(hiss)) * 2 * np.pi * 50 / 16000)
    recordings = [noise[: seconds * 16000] for noise in (hiss, hum) for seconds in (1, 3, 10, 40)]
    assert [each.text for each in transcriber.transcribe(recordings)] == [""] * 8


def test_speech_is_heard_in_hiss_as_loud_as_itself(transcriber, hello):
    said = samples_of(hello)
    noisy = np.float32(said + np.random.default_rng(0).normal(size=len(said)) * said.std()) / 4
    (heard,) = transcriber.transcribe(noisy, GREEDY, timestamps=False)
    assert heard.text and heard.segments[0].token_ids == reference_tokens(noisy, timestamps=False)


@pytest.mark.parametrize("prompt", [None, "Glossary: Brest, Vigo."])
def test_hiss_with_a_click_gives_no_text(transcriber, prompt):
    random = np.random.default_rng(0)
    room = random.normal(0, 0.003, 48000)
    room[800:880] += random.normal(0, 0.2, 80)
    assert transcriber.transcribe(room, language="en", prompt=prompt)[0].text == ""


def test_speech_is_heard_wherever_a_file_keeps_it(transcriber, hello, tmp_path):
    said = samples_of(hello)
    mp3 = encoded(said, container="mp3", codec="libmp3lame", rate=44100)
    files = {
        "after another MP3": encoded(said[:8000] * 0, container="mp3", codec="libmp3lame") + mp3 + bytes(2000),
        "in opposite phase": encoded([said, -said]),
        "70 dB down": encoded(said * 3e-4),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    found = transcriber.transcribe([tmp_path / name for name in files], language="en")
    assert [each.error or word_error_rate(each.text, SAID) < 0.2 for each in found] == [True] * 3


def test_speech_after_a_gap_in_the_timestamps_keeps_its_time(transcriber, hello, tmp_path):
    said = np.pad(samples_of(hello), (0, 80000))[:80000]
    (tmp_path / "a.webm").write_bytes(encoded(np.tile(said, 2), container="webm", codec="libopus", pause=(5, 20)))
    (transcript,) = transcriber.transcribe(tmp_path / "a.webm", language="en")
    starts = [segment.start for segment in transcript.segments if "morning" in segment.text]
    assert starts == pytest.approx([0, 25], abs=0.2)


def test_a_window_whose_text_does_not_fit_loses_no_speech(transcriber, hello, monkeypatch):
    """As in a language that takes many tokens to a word. Here the room is made small instead."""
    manifest = replace(transcriber._runner.manifest, max_context=40)
    monkeypatch.setattr(transcriber._runner, "manifest", manifest)
    twice = np.tile(np.pad(samples_of(hello), (0, 80000))[:80000], 2)
    (transcript,) = transcriber.transcribe(twice, language="en", timestamps=False)
    assert word_error_rate(transcript.text, f"{SAID} {SAID}") < 0.1


def test_the_command_reads_each_format_and_goes_on_past_bad_files(whisper, hello, tmp_path):
    good = [write(samples_of(hello), tmp_path / f"as-{suffix}.{suffix}") for suffix in FORMATS]
    bad = {"empty.mp3": b"", "notes.wav": b"Not audio at all.", "cut.wav": hello.read_bytes()[:30001]}
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    files = [str(path) for path in (*(tmp_path / name for name in bad), *good)]
    result = CliRunner().invoke(main, ["transcribe", "--model", str(whisper), *files], catch_exceptions=False)
    assert result.exit_code == 1
    assert [name in line for name, line in zip(bad, result.stderr.splitlines(), strict=True)] == [True] * 3
    lines = result.stdout.splitlines()
    assert lines[:3] == [""] * 3 and [word_error_rate(line, SAID) < 0.2 for line in lines[3:]] == [True] * 5


def test_it_writes_subtitles_with_no_torch(whisper, hello, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; from qsample.cli import main; main()"
    )
    command = [
        sys.executable,
        "-c",
        program,
        "transcribe",
        "--model",
        whisper,
        hello,
        "--format",
        "srt",
        "-o",
        tmp_path,
    ]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""
    assert (tmp_path / "hello.srt").read_text().startswith("1\n00:00:00,000 --> 00:00:0")
    result = CliRunner().invoke(main, ["transcribe", "--model", str(whisper), str(hello), "--format", "json"])
    assert json.loads(result.stdout)["language"] == "en"


def test_the_official_client(whisper, transcriber, hello, clips, tmp_path):
    (expected,), german = transcriber.transcribe(hello), write(clips[3], tmp_path / "german.mp3")
    with serving(whisper) as server:
        client = official_client(server)
        audio = client.audio
        assert audio.transcriptions.create(model=NAME, file=hello, temperature=0).text == expected.text
        verbose = audio.transcriptions.create(
            model=NAME, file=hello, language="en", response_format="verbose_json", timestamp_granularities=["segment"]
        )
        assert [(each.end, each.tokens) for each in verbose.segments] == [
            (s.end, s.token_ids) for s in expected.segments
        ]
        assert audio.transcriptions.create(model=NAME, file=hello, response_format="vtt").startswith("WEBVTT")
        (translated,) = transcriber.transcribe(german, task="translate", prompt="The weather.")
        assert audio.translations.create(model=NAME, file=german, prompt="The weather.").text == translated.text
        assert translated.text not in ("", transcriber.transcribe(german, prompt="The weather.")[0].text)

        refused = [
            ({"file": ("notes.wav", b"Not audio.")}, 400, "notes.wav"),
            ({"file": ("big.wav", bytes(26 << 20))}, 413, "over the limit"),
            ({"file": hello, "language": "klingon"}, 400, "language must be one of"),
            ({"file": hello, "temperature": -1}, 400, "temperature"),
            ({"file": hello, "timestamp_granularities": ["word"]}, 400, "not supported"),
            ({"file": hello, "extra_headers": {"Origin": "http://localhost:1"}}, 403, "web pages"),
        ]
        for fields, status, reason in refused:
            with pytest.raises(openai.APIStatusError, match=reason) as caught:
                audio.transcriptions.create(model=NAME, **fields)
            assert caught.value.status_code == status
        with pytest.raises(openai.BadRequestError, match="takes audio"):
            client.completions.create(model=NAME, prompt="Hello")

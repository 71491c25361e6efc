"""Files, features, segments and subtitles, with no model."""

import os
import tracemalloc
import wave
from contextlib import closing

import numpy as np
import pytest
import transformers

from qsample import QsampleError
from qsample.audio.samples import blocks
from qsample.audio.spectrogram import Spectrogram
from qsample.audio.transcript import FORMATS as WRITERS
from qsample.audio.transcript import Segment, Transcript, split_window
from tests.speech.recordings import FORMATS, samples_of, write

TONE = 0.3 * np.sin(2 * np.pi * 440 * np.arange(4 * 16000) / 16000)


@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_is_read_at_any_rate_and_refused_when_cut_short(tmp_path, suffix):
    path = write(TONE, tmp_path / f"Ünï cödé: 1.{suffix}")
    found = samples_of(path)
    assert abs(len(found) - len(TONE)) < 1600
    assert np.abs(np.fft.rfft(found[16000:32000])).argmax() == 440
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(QsampleError, match="cut short"):
        samples_of(path)


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    path = write(TONE, tmp_path / "a.wav")
    content = bytearray(path.read_bytes())
    for at in (4, content.index(b"data") + 4):
        content[at : at + 4] = b"\xff" * 4
    path.write_bytes(content)
    assert len(samples_of(path)) == len(TONE)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"Dear diary,\n" * 99, "is not audio"),
        (b"ffconcat version 1.0\nfile a.wav\n", "is not audio"),
    ],
    ids=["empty", "text", "a list of other files"],
)
def test_what_is_not_audio_is_refused(tmp_path, content, reason):
    write(TONE, tmp_path / "a.wav")
    (tmp_path / "b.wav").write_bytes(content)
    with pytest.raises(QsampleError, match=reason):
        samples_of(tmp_path / "b.wav")


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("length", [100, 479_999, 480_000, 480_001, 700_123])
def test_the_features_are_transformers(length, bins):
    samples = np.float32(np.random.default_rng(0).normal(size=length) * np.geomspace(1e-6, 0.3, length))
    extractor = transformers.WhisperFeatureExtractor(bins)
    padding = "max_length" if length <= 480_000 else "longest"
    (expected,) = extractor(samples, sampling_rate=16000, truncation=False, padding=padding).input_features
    with closing(Spectrogram(blocks(samples), bins)) as spectrogram:
        for start in {0, max(0, spectrogram.frames - 2000)}:
            wanted = expected[:, start : start + 3000]
            np.testing.assert_allclose(
                spectrogram.window(start), np.pad(wanted, [(0, 0), (0, 3000 - wanted.shape[1])]), atol=2e-4
            )


def test_memory_does_not_grow_with_a_recordings_length(tmp_path):
    def peak(minutes):
        with wave.open(os.fspath(tmp_path / "long.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(np.int16(TONE * 9999).tobytes() * 15 * minutes)
        tracemalloc.start()
        with closing(Spectrogram(blocks(tmp_path / "long.wav"), 80)) as spectrogram:
            assert spectrogram.window(spectrogram.frames - 1) is not None
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(2)
    assert peak(20) < 1.1 * short


@pytest.mark.parametrize(
    ("tokens", "parts", "reach"),
    [
        ([1, 2], [(0, 900, [1, 2])], 900),
        ([100, 1, 150], [(0, 100, [100, 1, 150])], 900),
        ([100, 1, 150, 160, 2, 200], [(0, 100, [100, 1, 150]), (120, 200, [160, 2, 200])], 900),
        ([100, 1, 150, 160, 2], [(0, 100, [100, 1, 150])], 100),
        ([100, 100], [(0, 0, [100])], 900),
    ],
)
def test_a_windows_segments_always_move_on(tokens, parts, reach):
    assert split_window(tokens, 100, 900) == (parts, reach)


def test_subtitles_keep_text_as_text():
    texts = [(0.0, 1.5, " a <b> &\n\nc --> d"), (2.0, 3.0, " "), (3599.98, 3661.0, " é")]
    transcript = Transcript("", [Segment(*each, [], 0, 0, 0, 0, 0) for each in texts])
    assert WRITERS["srt"](transcript) == (
        "1\n00:00:00,000 --> 00:00:01,500\na <b> & c -> d\n\n2\n00:59:59,980 --> 01:01:01,000\né\n\n"
    )
    assert WRITERS["vtt"](transcript).startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; &amp; c --&gt; d\n\n"
    )

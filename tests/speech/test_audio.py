"""Files, features, segments and subtitles, with no model."""

import os
import tracemalloc
import wave
from contextlib import closing

import numpy as np
import pytest
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from qsample import QsampleError
from qsample.audio.activity import find_sound
from qsample.audio.languages import NAMES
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
            assert spectrogram.frames == minutes * 6000
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(2)
    assert peak(20) < 1.1 * short


def heard(samples):
    """The stretches, in frames, that the model would be given."""
    with closing(Spectrogram(blocks(np.float32(samples)), 80)) as spectrogram:
        start, stretches = 0, []
        while start < spectrogram.frames:
            frames, has_sound = find_sound(spectrogram.powers(start)[: spectrogram.frames - start])
            stretches += [(start, start + frames)] * has_sound
            start += frames
    return stretches


@pytest.mark.parametrize("hiss", [0, 0.003])
@pytest.mark.parametrize(("milliseconds", "is_heard"), [(5, False), (20, False), (100, True)])
def test_a_click_is_passed_over_and_a_quiet_syllable_is_not(hiss, milliseconds, is_heard):
    for seed in range(8):
        random, length = np.random.default_rng(seed), 16 * milliseconds
        room = random.normal(0, hiss, 48000)
        room[800 + 170 * seed :][:length] += random.normal(0, 0.009 if is_heard else 0.2, length)
        assert heard(room) == [(0, 300)] * is_heard


def test_hiss_beside_zeros_is_passed_over_unless_it_is_as_short_as_a_word():
    hiss = np.random.default_rng(0).normal(0, 0.003, 48000)
    assert heard(np.pad(hiss, 80000)) == []
    assert len(heard(np.pad(hiss[:20000], 80000))) == 1


def test_a_window_starts_just_before_its_sound_and_ends_at_a_long_silence():
    swell = np.random.default_rng(0).normal(size=4 * 16000) * np.geomspace(0.001, 0.2, 4 * 16000)
    first, second = heard(np.concatenate([swell, np.zeros(21 * 16000), swell]))
    assert first == pytest.approx((0, 500), abs=3) and second == pytest.approx((2490, 2900), abs=3)


def test_hours_of_zeros_take_no_room():
    with closing(Spectrogram([np.zeros(60 * 16000, np.float32)] * 120, 80)) as spectrogram:
        assert spectrogram.frames == 720_000
        assert os.fstat(spectrogram._file.fileno()).st_blocks * 512 < 720_000 * 80 * 4 / 20
        np.testing.assert_array_equal(spectrogram.powers(719_000), np.full((1000, 80), -10))


def test_the_languages_names_are_transformers():
    assert NAMES == LANGUAGES


@pytest.mark.parametrize(
    ("tokens", "parts", "reach"),
    [
        ([100, 1, 2], [(0, 900, [100, 1, 2])], 900),
        ([100, 1, 150], [(0, 100, [100, 1, 150])], 100),
        ([100, 1, 150, 160, 2, 200], [(0, 100, [100, 1, 150]), (120, 200, [160, 2, 200])], 200),
    ],
)
def test_a_window_whose_tokens_ran_out_reaches_only_its_last_segment(tokens, parts, reach):
    assert split_window(tokens, 100, 900, is_cut=True) == (parts, reach)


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

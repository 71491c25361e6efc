"""The files that people bring: joined, padded, cut, damaged, paused, and with their speech in any channel or track."""

import io
import re

import av
import numpy as np
import pytest

from qsample import QsampleError
from qsample.audio.samples import blocks
from tests.speech.recordings import Pipe, encoded, samples_of

SECONDS = np.arange(6 * 16000) / 16000
LOW, HIGH = (0.3 * np.sin(2 * np.pi * pitch * SECONDS) for pitch in (440, 1000))
NOISE = np.random.default_rng(0).normal(0, 0.1, len(SECONDS))  # which takes the same number of bytes each second
CODECS = {
    "mp3": "libmp3lame",
    "adts": "aac",
    "flac": "flac",
    "ogg": "libopus",
    "webm": "libopus",
    "ipod": "aac",
    "mpegts": "aac",
    "avi": "libmp3lame",
    "wav": "pcm_s16le",
    "caf": "pcm_s16le",
}


def file_of(samples, container, **options):
    return encoded(samples, container=container, codec=CODECS[container], **options)


def pitch_at(samples, second):
    return np.abs(np.fft.rfft(samples[second * 16000 :][:16000])).argmax()


def loss_in(content):
    """The seconds that the refusal names."""
    with pytest.raises(QsampleError, match="cut short or damaged: the audio is lost") as caught:
        samples_of(content)
    return [float(number) for number in re.findall(r"\d+\.\d", str(caught.value))]


def zeroed(content, share, count):
    at = int(len(content) * share)
    return content[:at] + bytes(count) + content[at + count :]


@pytest.mark.parametrize("container", ["mp3", "adts", "flac", "ogg", "webm", "mpegts"])
@pytest.mark.parametrize("rate", [48000, 16000], ids=["at one rate", "at two rates"])
def test_two_files_that_were_joined_are_both_read(container, rate):
    found = samples_of(file_of(LOW, container, rate=48000) + file_of(HIGH, container, rate=rate))
    assert len(found) / 16000 == pytest.approx(12, abs=0.3)
    assert [pitch_at(found, second) for second in (1, 4, 7, 10)] == [440, 440, 1000, 1000]


def test_a_picture_between_a_stereo_and_a_mono_mp3_is_no_damage():
    tag = b"ID3\3\0\0\0\x08\0\0" + np.random.default_rng(0).bytes(8 << 14)
    found = samples_of(file_of([LOW, LOW], "mp3") + tag + file_of(HIGH, "mp3", options={"id3v2_version": "0"}))
    assert [pitch_at(found, second) for second in (1, 10)] == [440, 1000]


def test_a_tag_that_the_library_finds_fault_with_is_no_damage():
    title = b"TIT2\0\0\0\5\0\0" + b"\1abcd"  # UTF-16 with no byte order mark
    bare = file_of(LOW, "mp3", options={"id3v2_version": "0", "write_xing": "0"})
    assert len(samples_of(b"ID3\3\0\0\0\0\0\x0f" + title + bare)) == len(samples_of(bare))


@pytest.mark.parametrize("container", ["wav", "ipod"])
def test_a_joined_file_of_which_the_library_reads_only_the_first_is_refused(container):
    assert loss_in(file_of(NOISE, container) * 2) == pytest.approx([6], abs=0.1)


@pytest.mark.parametrize("container", [name for name in CODECS if name != "mpegts"])
def test_zeros_or_a_tag_after_a_file_lose_nothing(container):
    content = file_of(LOW, container)
    whole = samples_of(content)
    assert len(whole) / 16000 == pytest.approx(6, abs=0.15)
    for tail in (bytes(2000), bytes(100_000), b"TAG".ljust(128)):
        found = samples_of(content + tail)
        assert 0 <= len(found) - len(whole) < 1152  # an MP3's last frame may keep its padding
        np.testing.assert_array_equal(found[: len(whole)], whole)


@pytest.mark.parametrize("container", [name for name in CODECS if name != "ipod"])
def test_a_file_that_was_written_to_a_pipe_and_comes_through_one_is_whole(container):
    found = samples_of(Pipe(file_of(LOW, container, is_piped=True)))
    assert len(found) / 16000 == pytest.approx(6, abs=0.15)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000])
def test_a_wav_with_a_placeholder_for_its_size_is_whole(size):
    content = bytearray(file_of(LOW, "wav"))
    at = content.index(b"data") + 4
    content[at : at + 4] = size.to_bytes(4, "little")
    assert len(samples_of(bytes(content), max_seconds=7)) == len(LOW)


@pytest.mark.parametrize(
    ("container", "is_piped"), [*((name, False) for name in CODECS if name not in ("ipod", "mpegts")), ("webm", True)]
)
def test_a_file_that_is_cut_in_half_says_where(container, is_piped):
    content = file_of(NOISE, container, is_piped=is_piped)
    start, *stated = loss_in(content[: len(content) * 11 // 20])
    assert 2.5 < start < 3.5
    assert stated == pytest.approx([6] * (container in ("mp3", "flac", "webm", "avi", "wav") and not is_piped), abs=0.2)


def test_an_ogg_with_600_bytes_zeroed_says_which_page_is_lost():
    content = file_of(NOISE, "ogg")  # a page holds a second
    assert loss_in(zeroed(content, 0.6, 600)) == [3, 4]
    assert loss_in(zeroed(content, 0.05, 600)) == [1]
    assert loss_in(zeroed(content, 0.9, 600))[0] == 5


@pytest.mark.parametrize("container", ["mp3", "adts", "flac", "ipod", "webm"])
def test_a_file_with_a_third_zeroed_says_where(container):
    content = file_of(NOISE, container)
    start, end = loss_in(zeroed(content, 1 / 3, len(content) // 3))
    assert start == pytest.approx(2, abs=0.3) and 3.6 < end <= 6


def test_one_bad_frame_is_too_short_to_refuse_a_file_for():
    content = file_of(NOISE, "ipod", rate=48000)
    with av.open(io.BytesIO(content)) as container:
        packet = list(container.demux())[100]
    damaged = content[: packet.pos] + bytes(packet.size) + content[packet.pos + packet.size :]
    assert len(samples_of(damaged)) == pytest.approx(len(samples_of(content)), abs=2)


@pytest.mark.parametrize("container", ["webm", "ogg", "ipod", "mpegts"])
def test_a_gap_in_the_timestamps_is_silence(container):
    found = samples_of(file_of(np.concatenate([LOW[:64000], HIGH]), container, pause=(4, 21)))
    assert len(found) / 16000 == pytest.approx(31, abs=0.15)
    assert (pitch_at(found, 2), pitch_at(found, 26)) == (440, 1000)
    assert not found[5 * 16000 : 24 * 16000].any()


def test_the_frames_that_mark_a_pause_in_a_phone_call_are_silence():
    speech, comfort_noise, nothing = b"\x3c" + bytes(31), b"\x44" + bytes(5), b"\x7c"  # 20 ms each
    content = b"#!AMR\n" + speech * 50 + (comfort_noise + nothing * 7) * 25 + speech * 50 + nothing
    assert len(samples_of(content)) / 16000 == pytest.approx(6, abs=0.05)


def test_a_recording_that_starts_hours_into_a_stream_is_as_long_as_its_sound():
    found = samples_of(file_of(LOW, "webm", pause=(-1, 3 * 3600)), max_seconds=7200)
    assert len(found) / 16000 == pytest.approx(6, abs=0.1)


def test_a_gap_of_years_is_refused_before_it_is_filled():
    samples = blocks(io.BytesIO(file_of(LOW, "webm", pause=(4, 10**8))))
    with pytest.raises(QsampleError, match="over the limit of 24 hours"):
        next(samples)


@pytest.mark.parametrize("container", ["wav", "flac", "mp3", "ipod", "ogg", "webm"])
def test_a_stated_length_over_the_limit_is_refused_before_any_decoding(container, monkeypatch):
    content = file_of(LOW, container)
    assert len(samples_of(content, max_seconds=6)) >= len(LOW)
    monkeypatch.delattr("qsample.audio.container.Track.packets")
    with pytest.raises(QsampleError, match="over the limit of 5 seconds") as caught:
        samples_of(content, max_seconds=5)
    assert caught.value.code == "audio_too_long"


def test_a_length_that_is_not_stated_is_counted_and_not_guessed():
    """Silence takes few bytes, so a guess from the first frames' bit rate is far too long."""
    content = file_of(np.concatenate([NOISE * 0, NOISE]), "adts")
    assert len(samples_of(content, max_seconds=12)) / 16000 == pytest.approx(12, abs=0.15)
    with pytest.raises(QsampleError, match="over the limit of 11 seconds"):
        samples_of(content, max_seconds=11)


@pytest.mark.parametrize("rate", [1, 2**30])
def test_a_sample_rate_that_no_recorder_has_is_refused(rate):
    content = bytearray(file_of(LOW, "wav"))
    content[24:28] = rate.to_bytes(4, "little")
    with pytest.raises(QsampleError, match=f"sample rate must be from 1000 to 768000 Hz, got {rate}"):
        samples_of(bytes(content))


@pytest.mark.parametrize(
    "gains",
    [[1, 1], [1] * 6, [1, -1], [0.5, 1], [0, 0, 1, 0, 0, 0], [0] * 9 + [1]],
    ids=["stereo", "5.1", "opposite phase", "off centre", "the centre of 5.1", "the last of 10"],
)
def test_channels_mix_to_the_level_of_the_loudest(gains):
    sound = np.tile(NOISE, 2)  # more than a block
    found = samples_of(encoded(np.outer(gains, sound)))
    np.testing.assert_allclose(found * np.sign(found @ sound), sound, atol=1e-3)


def test_a_speaker_on_each_channel_keeps_their_level():
    first, second = LOW * (SECONDS < 3), HIGH / 5 * (SECONDS >= 3)
    np.testing.assert_allclose(np.abs(samples_of(encoded([first, second]))), np.abs(first + second), atol=1e-3)


def test_of_several_tracks_one_must_be_chosen():
    content = encoded(LOW, [HIGH, HIGH], container="matroska", codec="flac")
    assert [pitch_at(samples_of(content, track=track), 1) for track in (1, 2)] == [440, 1000]
    for track, problem in ((None, "it has 2 audio tracks"), (3, "it has no audio track 3")):
        with pytest.raises(QsampleError, match=rf"{problem}. Choose .* 1 \(mono\), 2 \(stereo\)") as caught:
            samples_of(content, track=track)
        assert caught.value.field == "track"


def test_a_video_may_go_on_after_its_sound():
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as output, av.open(io.BytesIO(file_of(LOW, "webm"))) as sound:
        video = output.add_stream("mpeg4", 1, width=16, height=16)
        audio = output.add_stream_from_template(sound.streams[0])
        for packet in sound.demux():
            if packet.size:
                packet.stream = audio
                output.mux(packet)
        for frame in [*(av.VideoFrame(16, 16, "yuv420p") for _ in range(20)), None]:
            output.mux(video.encode(frame))
    assert len(samples_of(file.getvalue())) / 16000 == pytest.approx(6, abs=0.1)


def test_floats_in_the_range_of_int16_are_refused_as_an_array_and_scaled_in_a_file():
    with pytest.raises(QsampleError, match=r"from -1 to 1 .* got values up to 9830"):
        samples_of(LOW * 32768)
    np.testing.assert_allclose(samples_of(encoded(LOW * 32768)), LOW / 0.3, atol=1e-3)


def test_a_spike_in_a_file_of_floats_does_not_drown_the_rest():
    found = samples_of(encoded(np.concatenate([[1e30], LOW])))
    np.testing.assert_allclose(found, [10, *LOW], atol=1e-6)


def test_the_librarys_logging_is_left_as_it_was():
    before = av.logging.get_level(), av.logging.get_skip_repeated()
    loss_in(zeroed(file_of(NOISE, "ogg"), 0.6, 600))
    assert (av.logging.get_level(), av.logging.get_skip_repeated()) == before

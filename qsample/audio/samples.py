"""A recording as blocks of mono samples at the model's rate."""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np

from qsample.bundle.speech import SAMPLE_RATE
from qsample.errors import ParameterError, QsampleError

Audio = str | os.PathLike[str] | BinaryIO | np.ndarray
BLOCK = 1 << 17  # samples
# Only containers that hold their own audio: a playlist would have the library open other files and hosts.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,mov,aac,ogg,matroska,aiff,caf,au,amr,asf,mpeg",
    "protocol_whitelist": "",
}
_SLACK = 0.5  # seconds by which a codec's padding may make a stated length differ
_UNKNOWN_SIZE = 0x7FFF0000  # a WAV that was written to a pipe states this many bytes or more
_LONGEST_PAGE = 65307  # of Ogg


def unreadable(reason: str) -> ParameterError:
    return ParameterError(reason, field="audio", code="invalid_audio")


def blocks(audio: Audio) -> Iterator[np.ndarray]:
    """Errors do not name the recording."""
    if isinstance(audio, np.ndarray):
        yield from _of_array(audio)
        return
    try:
        with ExitStack() as stack:
            yield from _decoded(
                stack.enter_context(open(audio, "rb")) if isinstance(audio, str | os.PathLike) else audio
            )
    except OSError as error:
        raise unreadable(f"it cannot be read: {error.strerror}") from error


def _of_array(samples: np.ndarray) -> Iterator[np.ndarray]:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        shape = f"{samples.dtype} of shape {samples.shape}"
        raise unreadable(f"an array must be one channel of floats from -1 to 1 at {SAMPLE_RATE} Hz, got {shape}")
    return (samples[start : start + BLOCK].astype(np.float32) for start in range(0, len(samples), BLOCK))


def _decoded(file: BinaryIO) -> Iterator[np.ndarray]:
    try:
        import av
    except ModuleNotFoundError as error:
        raise QsampleError("reading audio files needs av: install the extra `audio`") from error
    if file.seekable() and not _part(file, 0, 1):
        raise unreadable("it is empty")
    count, is_damaged = 0, False
    try:
        with av.open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise unreadable("it has no audio track")
            stream, resampler = container.streams.audio[0], av.AudioResampler("flt", "mono", SAMPLE_RATE, BLOCK)
            for packet in container.demux(stream):
                is_damaged = packet.is_corrupt or is_damaged
                for frame in [*packet.decode(), *[None] * (packet.size == 0)]:
                    for block in resampler.resample(frame):
                        count += block.samples
                        yield block.to_ndarray()[0]
            if _is_cut_short(file, container.format.name, stream, count / SAMPLE_RATE, is_damaged):
                raise unreadable(f"it is cut short, after {count / SAMPLE_RATE:.1f} seconds")
    except (av.FFmpegError, ValueError) as error:
        if isinstance(error, QsampleError):
            raise
        raise unreadable("it is cut short or damaged, or is not audio (WAV, FLAC, MP3, M4A or Ogg)") from error


def _is_cut_short(file: BinaryIO, container: str, stream: Any, seconds: float, is_damaged: bool) -> bool:
    """The library reads such a file to its end, and says nothing."""
    if container == "wav":
        return is_damaged and file.seekable() and 0 < int.from_bytes(_part(file, 4, 4), "little") < _UNKNOWN_SIZE
    if container == "ogg" and file.seekable():
        page = _part(file, max(0, file.seek(0, io.SEEK_END) - _LONGEST_PAGE), _LONGEST_PAGE).rpartition(b"OggS")[2]
        return len(page) < 23 or len(page) < 23 + page[22] + sum(page[23 : 23 + page[22]])
    is_estimate = container in ("aac", "amr", "mpeg") or (container == "mp3" and not stream.start_time)  # by bit rate
    return not is_estimate and seconds + _SLACK < (stream.duration or 0) * stream.time_base


def _part(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    content = file.read(size)
    file.seek(0)
    return content

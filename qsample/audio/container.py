"""Opens a file with PyAV, and gathers what FFmpeg reports: the tracks, the stated length and any damage."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from qsample.audio.refusals import unreadable
from qsample.errors import ParameterError

# Only containers that hold their own audio: a playlist would have FFmpeg open other files and hosts.
_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,mov,aac,ogg,matroska,aiff,caf,au,amr,asf,mpeg,mpegts,avi,flv,wv",
    "protocol_whitelist": "",
}
_PLACEHOLDER_BYTES = 0x7F000000  # a WAV that was written to a pipe states this size or more
_LONGEST_OGG_PAGE = 65307
_ENDED_BY_HEADER = ("wav", "w64", "aiff", "caf", "asf", "flv", "wv")  # FFmpeg stops at the stated end
_SKIPPING_DAMAGE = ("ogg", "matroska,webm")  # FFmpeg skips damage in these, and only logs it
_BYTES_OF_TAGS = 32 << 10


class _Messages:
    """Captures FFmpeg's log, which PyAV discards. The setting is global, so it changes only while a file is open."""

    def __init__(self) -> None:
        self._lock, self._readers, self._settings = threading.Lock(), 0, ExitStack()

    @contextmanager
    def captured(self) -> Iterator[list[tuple[int, str, str]]]:
        """Yield a list that receives this thread's warnings and errors as (level, source, text)."""
        with self._lock:
            if not self._readers:
                self._settings.callback(av.logging.set_level, av.logging.get_level())
                self._settings.callback(av.logging.set_skip_repeated, av.logging.get_skip_repeated())
                av.logging.set_level(av.logging.WARNING)
                av.logging.set_skip_repeated(False)
            self._readers += 1
        try:
            with av.logging.Capture() as messages:
                yield messages
        finally:
            with self._lock:
                self._readers -= 1
                if not self._readers:
                    self._settings.close()


_MESSAGES = _Messages()


class _Continued:
    """A view of a file that seems to go on past its end, with zeros.

    FFmpeg 8 hides a cut in two formats. It drops the length that a WAV states if the file is shorter, and takes half
    of an Ogg page for the end. Through this view it reports that length, and that page's wrong checksum.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._end, self._position = file, file.seek(0, io.SEEK_END) + _LONGEST_OGG_PAGE, 0

    def read(self, size: int) -> bytes:
        size = min(size, self._end - self._position)
        if size <= 0:
            return b""
        self._file.seek(self._position)
        self._position += size
        return self._file.read(size).ljust(size, b"\0")

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: 1 << 40}[whence]
        return self._position

    def tell(self) -> int:
        return self._position


class Track:
    """One audio track of an open file."""

    def __init__(self, file: BinaryIO, number: int | None, stack: ExitStack) -> None:
        """`number` counts audio tracks from 1. The file stays open until `stack` closes."""
        self._messages, self._stack = stack.enter_context(_MESSAGES.captured()), stack
        self._file, self._container = file, self._open(file)
        self.stream = _choose(self._container, number)
        self.format = self._container.format.name
        self.start = (self._container.start_time or 0) / av.time_base  # the timestamp at which a player shows 0:00
        self._stops_early = self.format in _ENDED_BY_HEADER or self._has_said("Found duplicated MOOV")
        self.stated_seconds = self._stated_seconds()
        if self.format == "ogg":
            self._container = self._open(_Continued(file))
        elif self.format == "aac":  # the AAC parser would hide that bytes were skipped
            self._container = self._open(file, fflags="+noparse+nofillin")
        self.stream = _choose(self._container, number)
        self.has_errors = False  # whether FFmpeg has found fault with the container so far
        self.others_end = 0.0  # the latest timestamp so far of the file's other streams, such as its video
        self._bytes_read = self._bytes_of_pictures = 0

    def packets(self) -> Iterator[av.Packet]:
        """Yield the track's packets, as far as FFmpeg can read them."""
        try:
            for packet in self._container.demux():
                self._note_errors()
                self._bytes_read = max(self._bytes_read, (packet.pos or 0) + packet.size)
                if packet.stream.index == self.stream.index and packet.size:
                    yield packet
                elif packet.stream.disposition & av.stream.Disposition.attached_pic:
                    self._bytes_of_pictures += packet.size
                elif packet.pts is not None:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self.others_end = max(self.others_end, end)
        except av.FFmpegError:
            self.has_errors |= self.format != "ogg"  # an Ogg always fails in the zeros that `_Continued` adds
        self._note_errors()

    def goes_on_unread(self) -> bool:
        """Whether more follows the last packet than tags and padding explain, as when two WAVs were joined."""
        if not self._stops_early:
            return False
        self._file.seek(self._bytes_read)
        unread = sum(len(part) - part.count(0) for part in iter(lambda: self._file.read(1 << 20), b""))
        return unread - self._bytes_of_pictures > max(_BYTES_OF_TAGS, self._bytes_read // 4)

    def _has_said(self, words: str) -> bool:
        return any(text.startswith(words) for _, _, text in self._messages)

    def _note_errors(self) -> None:
        if self.format in _SKIPPING_DAMAGE:
            sources = {source for level, source, _ in self._messages if level <= av.logging.ERROR}
            self.has_errors |= self.format in sources
        self._messages.clear()

    def _open(self, file: Any, **options: str) -> InputContainer:
        file.seek(0)
        self._messages.clear()
        return self._stack.enter_context(av.open(file, "r", options=_OPTIONS | options, metadata_errors="ignore"))

    def _stated_seconds(self) -> float | None:
        """Return the length that the file states, or None if it states none and FFmpeg only guesses."""
        if self.format == "wav":
            position = self._file.tell()
            stream = self._open(_Continued(self._file)).streams.audio[0]
            self._file.seek(position)
            seconds = _seconds(stream, stream.duration)
            is_placeholder = _PLACEHOLDER_BYTES <= seconds * (stream.bit_rate or 0) / 8 <= 1 << 32
        elif self.format == "avi":  # FFmpeg scales an AVI's `duration` to the size of a cut file
            seconds, is_placeholder = _seconds(self.stream, self.stream.frames), self.stream.frames == 1 << 30
        else:
            seconds = _seconds(self.stream, self.stream.duration) or (self._container.duration or 0) / av.time_base
            is_placeholder = self.format in ("mpeg", "mpegts")  # from the last timestamp, which a join resets
        return None if is_placeholder or self._has_said("Estimating duration") else seconds or None


def _seconds(stream: av.AudioStream, ticks: int | None) -> float:
    return float((ticks or 0) * (stream.time_base or 0))


def _choose(container: InputContainer, number: int | None) -> av.AudioStream:
    """Return the chosen track. Among several there is no default: a recorded call may have one for each speaker."""
    streams = enumerate(container.streams.audio, 1)
    tracks = {count: stream for count, stream in streams if stream.codec_context is not None}
    if not tracks:
        raise unreadable("it has no audio track that can be decoded")
    if number is None and len(tracks) == 1:
        (number,) = tracks
    if number in tracks:
        return tracks[number]
    listed = ", ".join(_describe(count, stream) for count, stream in list(tracks.items())[:16])
    problem = f"it has {len(tracks)} audio tracks" if number is None else f"it has no audio track {number}"
    raise ParameterError(f"{problem}. Choose one with --track or track=: {listed}", field="track")


def _describe(number: int, stream: av.AudioStream) -> str:
    labels = [f"{label!r:.40}" for label in (stream.metadata.get("title"), stream.language) if label]
    return f"{number} ({', '.join([*labels, stream.layout.name])})"

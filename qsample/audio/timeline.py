"""Decodes a track, and holds it to its timestamps: a pause becomes silence, and audio that is lost is an error."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import av

from qsample.audio.container import Track
from qsample.audio.refusals import check_length, unreadable

SHORTEST_WORD = 0.1  # seconds. Less than this is no pause, and no loss.
MAX_PAUSE_HOURS = 24  # for all pauses together, since a file of a few bytes can claim years
MIN_RATE, MAX_RATE = 1000, 768_000  # beyond these, resampling one packet could take gigabytes
_SLACK = 0.5  # seconds by which a codec's padding may make a stated length differ
_UNTIMED = ("mp3", "aac", "wav")  # these formats hold no timestamps, and FFmpeg makes some up
_TAGS = (b"ID3", b"TAG", b"APETAGEX")  # what lies between two MP3s that were joined


@dataclass
class _Loss:
    """A stretch of the recording, in seconds, and how much of it is missing."""

    start: float
    end: float
    missing: float


class Timeline:
    """Iterates over a track's decoded frames, with the length in seconds of each pause between them."""

    def __init__(self, track: Track, max_seconds: int | None) -> None:
        self._track, self._max_seconds = track, max_seconds
        self._origin = track.start  # the timestamp of position 0
        self._position = self._paused = 0.0  # seconds so far, and how many of them were pauses
        self._last_good: av.Packet | None = None
        self._is_after_damage = False  # whether FFmpeg has found fault with the last good packet, or one since
        self._undecoded = 0.0  # the seconds of the packets that have failed to decode since the last good one
        self._tag_end = 0.0  # the position up to which packets that do not decode are taken for a tag's
        self._has_lost_start = False
        self._losses: list[_Loss] = []

    def __iter__(self) -> Iterator[av.AudioFrame | float]:
        track = self._track
        # Some formats count a length from the first timestamp, and some from 0. Each check takes the milder reading.
        check_length((track.stated_seconds or 0) - max(0, track.start) - _SLACK, self._max_seconds)
        for packet in track.packets():
            if frames := self._decode(packet):
                self._has_lost_start |= not self._position and track.has_errors and track.start > SHORTEST_WORD
                if pause := self._pause_before(packet, frames[0]):
                    yield pause
                self._last_good, self._is_after_damage, self._undecoded = packet, packet.is_corrupt, 0.0
                yield from map(self._counted, frames)
        yield from map(self._counted, track.stream.decode(None))
        self._check_whole()

    def _decode(self, packet: av.Packet) -> list[av.AudioFrame]:
        content = bytes(packet).lstrip(b"\0") if self._track.format in _UNTIMED else None
        if content is not None and content.startswith(_TAGS):
            self._tag_end = self._position + 1  # a picture in it may hold what passes for a few frames
        try:
            return self._track.stream.decode(packet)
        except av.FFmpegError:
            if self._track.stream.codec_context.name.startswith("amr"):
                return []  # FFmpeg 8 refuses the frames with which a phone marks a pause
            self._is_after_damage |= content != b"" and self._position >= self._tag_end
            self._undecoded += float((packet.duration or 0) * packet.time_base)
            return []

    def _counted(self, frame: av.AudioFrame) -> av.AudioFrame:
        if not MIN_RATE <= frame.sample_rate <= MAX_RATE:
            raise unreadable(f"its sample rate must be from {MIN_RATE} to {MAX_RATE} Hz, got {frame.sample_rate}")
        self._advance(frame.samples / frame.sample_rate)
        return frame

    def _advance(self, seconds: float) -> None:
        self._position += seconds
        check_length(self._position - _SLACK, self._max_seconds)

    def _pause_before(self, packet: av.Packet, frame: av.AudioFrame) -> float:
        """Return the seconds that are missing before this frame. They are a loss if FFmpeg has reported damage."""
        track = self._track
        if track.format in _UNTIMED:
            seconds = self._skipped_seconds(packet, frame)
        elif frame.time is None or (
            track.format in ("flac", "ogg") and frame.time_base != Fraction(1, frame.sample_rate)
        ):
            seconds = self._undecoded  # these two count in samples, so a change of rate spoils the timestamps
        else:
            seconds = frame.time - self._origin - self._position
            if seconds < -SHORTEST_WORD:  # another file was joined on
                self._origin += seconds
            seconds = max(seconds, self._undecoded)
        if seconds <= (0 if self._is_after_damage else SHORTEST_WORD):
            return 0.0
        if self._is_after_damage or track.has_errors or track.format in (*_UNTIMED, "flac"):  # these hold no pauses
            self._lose(seconds)
        self._advance(seconds)
        self._paused += seconds
        if self._paused > MAX_PAUSE_HOURS * 3600:
            raise unreadable(f"the gaps in its timestamps are over the limit of {MAX_PAUSE_HOURS} hours")
        return seconds

    def _skipped_seconds(self, packet: av.Packet, frame: av.AudioFrame) -> float:
        """How long the bytes that were passed over would have played, at this packet's bit rate."""
        good = self._last_good
        if good is None or self._position < self._tag_end:
            return 0.0
        skipped = (packet.pos or 0) - (good.pos or 0) - good.size
        return skipped / max(packet.size, good.size) * frame.samples / frame.sample_rate

    def _lose(self, seconds: float) -> None:
        """Record that audio is lost at the current position. Losses within a second of each other count as one."""
        if not self._losses or self._position > self._losses[-1].end + 1:
            self._losses.append(_Loss(self._position, self._position, 0.0))
        self._losses[-1].end = self._position + seconds
        self._losses[-1].missing += seconds

    def _check_whole(self) -> None:
        if not self._position:
            raise unreadable("it holds no audio: it is empty, cut short or damaged")
        losses = [loss for loss in self._losses if loss.missing >= SHORTEST_WORD]
        places = [f"from {loss.start:.1f} to {loss.end:.1f} seconds" for loss in losses]
        if self._has_lost_start:
            places.insert(0, f"before its first timestamp, {self._track.start:.1f} seconds")
        if end := self._lost_end(is_explained=bool(places)):
            places.append(end)
        if places:
            listed = ", and ".join([*places[:4], f"in {len(places) - 4} more places"] if len(places) > 5 else places)
            raise unreadable(f"it is cut short or damaged: the audio is lost {listed}")

    def _lost_end(self, is_explained: bool) -> str | None:
        """Describe the audio that is missing at the end. With `is_explained`, other losses account for any errors."""
        track, reach = self._track, self._position + max(0, self._track.start)
        if track.goes_on_unread():
            return f"from {self._position:.1f} seconds on, where its header says that it ends and the file goes on"
        if track.format != "mov":  # the others may state the length of their longest stream
            reach = max(reach, track.others_end)
        if track.stated_seconds is not None and reach < track.stated_seconds - _SLACK:
            return f"from {self._position:.1f} seconds to its stated end, at {track.stated_seconds:.1f}"
        # An Ogg's length is that of its last whole page, and a joined file states the length of its first part.
        if track.stated_seconds is not None and reach < track.stated_seconds + _SLACK and track.format != "ogg":
            return None
        # Anything may follow an MP3, and a file that was written to a pipe ends in a short packet.
        is_open_ended = track.format in ("mp3", "wav", "au") or (track.format == "caf" and not track.stream.frames)
        if (self._is_after_damage and not is_open_ended) or (track.has_errors and not is_explained):
            return f"from {self._position:.1f} seconds on"
        return None

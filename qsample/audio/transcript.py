"""A transcript, how a window's tokens become its segments, and the forms that it is written in."""

import html
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import NamedTuple

from qsample.bundle.speech import FRAMES_A_STAMP


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    text: str
    token_ids: list[int]  # timestamp tokens included
    # The remaining fields describe the window that the segment came from.
    seek: int  # the window's first frame, at 100 frames a second
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    text: str = ""
    segments: list[Segment] = field(default_factory=list)
    language: str | None = None  # a code, such as en
    duration: float = 0.0  # seconds
    error: str | None = None  # why the recording failed, with its name


class Part(NamedTuple):
    start: int  # in frames, from the start of the window
    end: int
    tokens: list[int]


def split_window(tokens: list[int], first_timestamp: int, frames: int, is_cut: bool = False) -> tuple[list[Part], int]:
    """Split a window's tokens at each pair of timestamps. Returns the whole segments, and the frames they cover.

    `is_cut` says that the tokens ran out before the model had finished, so speech may follow the last segment.
    """

    def frame(token: int) -> int:
        return max(0, token - first_timestamp) * FRAMES_A_STAMP

    is_stamp = [token >= first_timestamp for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if is_stamp[at - 1] and is_stamp[at]]
    is_whole = is_stamp[-2:] == [False, True]  # or the speech goes on past the window, and is heard again in the next
    if not cuts:
        end = max(map(frame, tokens), default=0) if is_whole or not is_cut else 0
        return [Part(0, end or frames, tokens)], end if end and is_cut else frames
    pieces = [tokens[start:stop] for start, stop in pairwise([0, *cuts, *[len(tokens)] * is_whole])]
    parts = [Part(frame(piece[0]), frame(piece[-1]), piece) for piece in pieces]
    return parts, frames if is_whole and not is_cut else parts[-1].end or frames


def _cues(segments: Sequence[Segment], decimal: str) -> Iterator[tuple[str, str]]:
    def clock(seconds: float) -> str:
        minutes, rest = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{decimal}{rest % 1000:03}"

    for segment in segments:
        if text := " ".join(segment.text.split()):
            yield f"{clock(segment.start)} --> {clock(segment.end)}", text


def _srt(transcript: Transcript) -> str:
    cues = enumerate(_cues(transcript.segments, ","), 1)
    return "".join(f"{number}\n{times}\n{text.replace('-->', '->')}\n\n" for number, (times, text) in cues)


def _vtt(transcript: Transcript) -> str:
    cues = _cues(transcript.segments, ".")
    return "WEBVTT\n\n" + "".join(f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in cues)


FORMATS: dict[str, Callable[[Transcript], str]] = {
    "text": lambda transcript: transcript.text + "\n",
    "json": lambda transcript: json.dumps(asdict(transcript)) + "\n",
    "srt": _srt,
    "vtt": _vtt,
}

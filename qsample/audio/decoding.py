"""Decodes a file to mono at the model's rate, whatever its own rate and channels, and however often they change."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from typing import BinaryIO

import av
import numpy as np

from qsample.audio.container import Track
from qsample.audio.mixer import Mixer
from qsample.audio.refusals import unreadable
from qsample.audio.timeline import Timeline
from qsample.bundle.speech import SAMPLE_RATE


def decode(file: BinaryIO, track: int | None, max_seconds: int | None, block_size: int) -> Iterator[np.ndarray]:
    """Yield a seekable file's audio as blocks of mono samples."""
    mixer = Mixer()
    try:
        with ExitStack() as stack:
            for form, run in groupby(Timeline(Track(file, track, stack), max_seconds), _form):
                if form is None:
                    count = round(sum(run) * SAMPLE_RATE)  # type: ignore[arg-type]
                    yield from (np.zeros(min(block_size, left), np.float32) for left in range(count, 0, -block_size))
                else:
                    yield from map(mixer.mix, _resampled(run, block_size))  # type: ignore[arg-type]
    except av.FFmpegError as error:
        raise unreadable("it is cut short or damaged, or is not audio (WAV, FLAC, MP3, M4A, Ogg or WebM)") from error


def _form(item: av.AudioFrame | float) -> tuple[str, str, int] | None:
    """Return a frame's format, layout and rate, which must not change for one resampler; or None for a pause."""
    return (item.format.name, item.layout.name, item.sample_rate) if isinstance(item, av.AudioFrame) else None


def _resampled(frames: Iterable[av.AudioFrame], block_size: int) -> Iterator[np.ndarray]:
    """Resample frames to the model's rate, and yield blocks of [samples, channels]."""
    resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=block_size)
    for frame in chain(frames, [None]):
        for block in resampler.resample(frame):
            yield block.to_ndarray().reshape(block.samples, -1)

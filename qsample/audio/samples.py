"""Reads a recording, from a file or an array, as blocks of mono samples at the model's rate."""

import os
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np

from qsample.audio.mixer import MAX_AMPLITUDE
from qsample.audio.refusals import check_length, unreadable, using_the_temporary_folder
from qsample.bundle.speech import SAMPLE_RATE
from qsample.errors import QsampleError

Audio = str | os.PathLike[str] | BinaryIO | np.ndarray
BLOCK = 1 << 17  # samples


def blocks(audio: Audio, track: int | None = None, max_seconds: int | None = None) -> Generator[np.ndarray, None, None]:
    """Yield a recording's blocks. Exhaust or close the generator; damage may be reported after the last block."""
    if isinstance(audio, np.ndarray):
        yield from _of_array(audio, max_seconds)
        return
    try:
        from qsample.audio.decoding import decode
    except ModuleNotFoundError as error:
        raise QsampleError("reading audio files needs av: install the extra `audio`") from error
    try:
        with ExitStack() as stack:
            file = stack.enter_context(open(audio, "rb")) if isinstance(audio, str | os.PathLike) else audio
            if not file.seekable():
                with using_the_temporary_folder():
                    pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(pipe, file)
                    file.seek(0)
            if not file.read(1):
                raise unreadable("it is empty")
            yield from decode(file, track, max_seconds, BLOCK)
    except OSError as error:
        raise unreadable(f"it cannot be read: {error.strerror}") from error


def _of_array(samples: np.ndarray, max_seconds: int | None) -> Iterator[np.ndarray]:
    wanted = f"an array must be one channel of floats from -1 to 1 at {SAMPLE_RATE} Hz"
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise unreadable(f"{wanted}, got {samples.dtype} of shape {samples.shape}")
    if (peak := max(samples.max(initial=0), -samples.min(initial=0))) > MAX_AMPLITUDE:
        raise unreadable(f"{wanted}, got values up to {peak:.6g}. Divide 16-bit samples by 32768.")
    check_length(len(samples) / SAMPLE_RATE, max_seconds)
    return (samples[start : start + BLOCK].astype(np.float32) for start in range(0, len(samples), BLOCK))

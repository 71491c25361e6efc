"""Whisper's log-mel features. A long recording keeps them in a temporary file, so that memory does not grow."""

import io
import tempfile
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cache

import numpy as np

from qsample.audio.activity import FLOOR
from qsample.audio.refusals import unreadable, using_the_temporary_folder
from qsample.bundle.speech import FRAMES, HOP, SAMPLE_RATE

WIDTH = 400  # samples in a frame
RANGE = 8  # powers of ten below the recording's peak, at which the features are cut off
_TAPER = np.hanning(WIDTH + 1)[:-1].astype(np.float32)


@cache
def _filters(bins: int) -> np.ndarray:
    """Return the mel filters, [frequencies, bins]: triangles of equal area on Slaney's scale."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(WIDTH, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(frequencies, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(bins)
    ]
    return np.array(triangles, np.float32).T


def _logarithm(energies: np.ndarray) -> np.ndarray:
    """Take log10 in double precision, since NumPy's single precision rounds differently on a CPU with AVX-512."""
    return np.log10(np.maximum(energies, 10.0**FLOOR), dtype=np.float64).astype(np.float32)


class Spectrogram:
    """The features of a whole recording, which it reads at once. Close it when done."""

    def __init__(self, blocks: Iterable[np.ndarray], bins: int) -> None:
        self._bins, self._peak, self.samples = bins, -np.inf, 0
        self._file = tempfile.SpooledTemporaryFile(2 * FRAMES * bins * 4)  # noqa: SIM115
        try:
            self._read(blocks)
        except BaseException:
            self.close()
            raise

    @property
    def frames(self) -> int:
        return self.samples // HOP

    def powers(self, start: int) -> np.ndarray:
        """Return the log-mel powers, [frames, bins], of the window that begins at the frame `start`."""
        self._file.seek(start * self._bins * 4)
        energies = np.frombuffer(self._file.read(FRAMES * self._bins * 4), np.float32).reshape(-1, self._bins)
        return _logarithm(energies)

    def window(self, start: int, frames: int = FRAMES) -> np.ndarray:
        """Return the model's input, [bins, FRAMES], from the frame `start`. All after `frames` frames is silenced."""
        powers = self.powers(start)
        if start + frames < self.frames:
            powers[frames:] = FLOOR
        features = np.zeros((self._bins, FRAMES), np.float32)
        features[:, : len(powers)] = (np.maximum(powers, np.float32(self._peak - RANGE)).T + 4) / 4
        return features

    def close(self) -> None:
        with suppress(OSError):  # a full disk, which was reported when it was written to
            self._file.close()

    def _read(self, blocks: Iterable[np.ndarray]) -> None:
        """Compute centred frames, with the ends reflected. A recording shorter than a window is padded first."""
        pending, has_begun = np.zeros(0, np.float32), False
        for block in blocks:
            if not np.isfinite(block).all():
                raise unreadable("it holds samples that are not finite")
            self.samples += len(block)
            pending = np.concatenate([pending, block])
            if self.samples > FRAMES * HOP:
                pending = pending if has_begun else np.pad(pending, (WIDTH // 2, 0), "reflect")
                pending, has_begun = self._write(pending), True
        if not self.samples:
            raise unreadable("it is empty")
        if not has_begun:
            pending = np.pad(np.pad(pending, (0, FRAMES * HOP - len(pending))), (WIDTH // 2, 0), "reflect")
        self._write(np.pad(pending, (0, WIDTH // 2), "reflect")[:-HOP])

    def _write(self, samples: np.ndarray) -> np.ndarray:
        """Store the energies of every whole frame in `samples`, and return the samples that later frames need."""
        if len(samples) < WIDTH:
            return samples
        frames = np.lib.stride_tricks.sliding_window_view(samples, WIDTH)[::HOP]
        with using_the_temporary_folder():
            if samples.any():
                spectra = np.fft.rfft(frames * _TAPER)
                # Not a matrix product: its threads would go on spinning beside the model's.
                energies = np.einsum("tf,fb->tb", spectra.real**2 + spectra.imag**2, _filters(self._bins))
                self._peak = max(self._peak, float(_logarithm(energies.max())))
                self._file.write(energies.astype(np.float32).tobytes())
            else:  # a hole in the file, so that hours of a pause take no time and no room
                self._file.rollover()
                self._file.seek(len(frames) * self._bins * 4 - 1, io.SEEK_CUR)
                self._file.write(b"\0")
            self._file.flush()
        return samples[len(frames) * HOP :]


def probe_features(bins: int) -> np.ndarray:
    """Return the features of gliding, pulsing harmonics, for checks that need an input and no words."""
    time = np.arange(10 * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * (140 * time + 8 * np.sin(4 * time))
    samples = sum(np.sin(n * phase) * np.sin(n + 9 * time) ** 2 / n for n in range(1, 24)) * 0.2
    with closing(Spectrogram([np.asarray(samples, np.float32)], bins)) as spectrogram:
        return spectrogram.window(0)

"""Whisper's log-mel features. A long recording's lie in a temporary file, so that memory does not grow with it."""

import tempfile
from collections.abc import Iterable
from functools import cache

import numpy as np

from qsample.audio.samples import unreadable
from qsample.bundle.speech import FRAMES, HOP, SAMPLE_RATE

WIDTH = 400  # samples in a frame
RANGE = 8  # powers of ten below the recording's peak, at which the features are cut off
SILENCE = -5.5  # no louder than noise at about -70 dBFS
STEADY = 0.5  # hiss and hum never rise by these 5 dB in any band. Whisper would make up words for them.
PATCH = 10  # frames and bins that are averaged for that
_TAPER = np.hanning(WIDTH + 1)[:-1].astype(np.float32)


@cache
def _filters(bins: int) -> np.ndarray:
    """[frequencies, bins]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(WIDTH, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(frequencies, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(bins)
    ]
    return np.array(triangles, np.float32).T


def _is_steady(powers: np.ndarray) -> bool:
    times, bands = (size // PATCH for size in powers.shape)
    if times < 5:  # too short to tell
        return False
    levels = powers[: times * PATCH, : bands * PATCH].reshape(times, PATCH, bands, PATCH).mean((1, 3))
    return bool((levels - np.median(levels, 0)).max() < STEADY)


class Spectrogram:
    """Close it when done."""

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

    def window(self, start: int) -> np.ndarray | None:
        """[bins, FRAMES] from that frame on, or None if they hold only silence or a steady noise."""
        self._file.seek(start * self._bins * 4)
        powers = np.frombuffer(self._file.read(FRAMES * self._bins * 4), np.float32).reshape(-1, self._bins)
        if powers.max() < SILENCE or _is_steady(powers[: self.frames - start]):
            return None
        features = np.zeros((self._bins, FRAMES), np.float32)
        features[:, : len(powers)] = (np.maximum(powers, np.float32(self._peak - RANGE)).T + 4) / 4
        return features

    def close(self) -> None:
        self._file.close()

    def _read(self, blocks: Iterable[np.ndarray]) -> None:
        """Frames are centred, with the ends reflected. Less than a window is first filled with silence."""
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
        """Returns the samples that later frames need."""
        if len(samples) < WIDTH:
            return samples
        frames = np.lib.stride_tricks.sliding_window_view(samples, WIDTH)[::HOP]
        spectra = np.fft.rfft(frames * _TAPER)
        # Not a matrix product: its threads would go on spinning beside the model's.
        energies = np.einsum("tf,fb->tb", spectra.real**2 + spectra.imag**2, _filters(self._bins))
        powers = np.log10(np.maximum(energies, 1e-10), dtype=np.float32)
        self._peak = max(self._peak, float(powers.max()))
        self._file.write(powers.tobytes())
        return samples[len(frames) * HOP :]


def probe_features(bins: int) -> np.ndarray:
    """A window of gliding, pulsing harmonics, for checks that need an input and no words."""
    time = np.arange(10 * SAMPLE_RATE) / SAMPLE_RATE
    phase = 2 * np.pi * (140 * time + 8 * np.sin(4 * time))
    samples = sum(np.sin(n * phase) * np.sin(n + 9 * time) ** 2 / n for n in range(1, 24)) * 0.2
    spectrogram = Spectrogram([np.float32(samples)], bins)  # type: ignore[list-item]
    features = spectrogram.window(0)
    spectrogram.close()
    assert features is not None
    return features

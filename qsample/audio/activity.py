"""Finds where a recording may hold speech. Whisper makes up words for the rest, and takes its times from them."""

import numpy as np

FLOOR = -10  # the log-mel power of digital silence
SILENCE = -7  # a little above the dither of 16-bit audio. Whisper makes out no words below it.
STEADY = 0.5  # hiss and hum never rise by these 5 dB in any band
PATCH = 10  # the frames, and the mel bins, that are averaged before comparing with STEADY
CLICK = 5  # frames. What lasts no longer is not a syllable.
LEAD = 100  # frames. A window's first timestamp is no later, so a longer silence there would mistime its speech.
PAUSE = 500  # frames of silence that end a window


def find_sound(powers: np.ndarray) -> tuple[int, bool]:
    """Return the frames in the first stretch of `powers`, [frames, bins], and whether that may hold speech."""
    loud = np.flatnonzero(powers.max(1) >= SILENCE)
    if not len(loud):
        return len(powers), False
    if loud[0] > LEAD:
        return int(loud[0]) - LEAD // 10, False
    before_pauses = loud[:-1][np.diff(loud) > PAUSE]
    length = int(before_pauses[0]) + LEAD if len(before_pauses) else len(powers)
    return length, not _is_noise(powers[:length])


def _is_noise(powers: np.ndarray) -> bool:
    """Whether there is nothing but clicks, over silence or a steady sound."""
    bands = powers[:, : powers.shape[1] // PATCH * PATCH].reshape(len(powers), -1, PATCH).mean(2)
    around = np.lib.stride_tricks.sliding_window_view(
        np.pad(bands, [(CLICK, CLICK), (0, 0)], "reflect"), 2 * CLICK + 1, 0
    )
    bands = np.median(around, 2)
    bands = bands[bands.max(1) > FLOOR]  # or hiss would seem to rise out of the zeros beside it
    times = len(bands) // PATCH
    if times < (5 if len(bands) == len(powers) else 20):  # too short to tell. A drawn-out vowel may stand alone.
        return not len(bands)
    levels = bands[: times * PATCH].reshape(times, PATCH, -1).mean(1)
    return bool((levels - np.median(levels, 0)).max() < STEADY)

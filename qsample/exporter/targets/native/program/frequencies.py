"""Find the frequencies behind a rotary table, so that a program can rotate at positions that the table lacks."""

from collections.abc import Sequence

import numpy as np

NEAREST = 4  # how many candidates are tried for each pair
TOLERANCE = 1e-6  # torch's sine is within a unit of the last place


def frequencies_of(cos: np.ndarray, sin: np.ndarray, known: Sequence[float]) -> tuple[np.ndarray, float] | None:
    """The frequency of each pair among those `known`, and the tables' scale. None unless they give the tables back."""
    candidates, scale = np.unique(np.array([0, *known, *(-each for each in known)], np.float32)), float(cos[0, 0])
    positions, found = np.arange(len(cos), dtype=np.float32)[:, None], []
    for pair in (cos + 1j * sin.astype(float)).T:
        nearest = candidates[np.argsort(np.abs(candidates - np.angle(pair[1])))[:NEAREST]]
        errors = np.abs(scale * np.exp(1j * (positions * nearest).astype(float)) - pair[:, None])
        best = errors.sum(0).argmin()
        if not errors[:, best].max() <= TOLERANCE * abs(scale):
            return None
        found.append(nearest[best])
    return np.array(found, np.float32), scale

"""Mixes a file's channels into one. A plain average would cancel channels in opposite phase, and dim a lone speaker."""

import numpy as np

MAX_AMPLITUDE = 10  # full scale is 1, and a codec or a filter may overshoot it a little
_FADE = 160  # samples over which one block's weights give way to the next's


class Mixer:
    """Mixes one recording's blocks, in order. A sound keeps the level that it has in its loudest channel."""

    def __init__(self) -> None:
        self._weights, self._full_scale = np.zeros(0, np.float32), 1.0

    def mix(self, block: np.ndarray) -> np.ndarray:
        """Mix a block of [samples, channels] down to [samples]."""
        if not np.isfinite(block).all():
            return np.full(len(block), np.nan, np.float32)
        block = self._within_range(block)
        if block.shape[1] == 1:
            return block[:, 0]
        weights = _weights(block)
        before = self._weights if self._weights.shape == weights.shape else weights
        self._weights = weights = -weights if before @ weights < 0 else weights
        mixed = np.einsum("sc,c->s", block, weights)
        change = np.einsum("sc,c->s", block[:_FADE], before - weights)
        mixed[:_FADE] += change * np.linspace(1, 0, len(change), dtype=np.float32)
        return mixed

    def _within_range(self, block: np.ndarray) -> np.ndarray:
        """Rescale a block, since floats may be on any scale, such as 16-bit integers'. A lone spike is clipped."""
        peaks = np.abs(block)
        if peaks.max() > MAX_AMPLITUDE * self._full_scale:
            self._full_scale = max(self._full_scale, float(np.quantile(peaks.max(1), 0.999, method="lower")))
        return np.clip(block / np.float32(self._full_scale), -MAX_AMPLITUDE, MAX_AMPLITUDE)


def _weights(block: np.ndarray) -> np.ndarray:
    """Return each channel's weight. From the loudest down, each gets the sign that does not cancel those before."""
    centred = np.ascontiguousarray(block.T)
    centred = centred - centred.mean(1, keepdims=True)
    covariance = np.einsum("as,bs->ab", centred, centred)  # not a matrix product, whose threads would go on spinning
    order = np.argsort(-covariance.diagonal(), kind="stable")
    signs = np.zeros(len(order), np.float32)
    for channel in order:
        signs[channel] = -1 if covariance[channel] @ signs < 0 else 1
    loudest = covariance[order[0]]
    copies = loudest @ signs / loudest[order[0]] if loudest[order[0]] else len(order)  # times it is in the sum
    return signs / np.float32(max(1, copies))

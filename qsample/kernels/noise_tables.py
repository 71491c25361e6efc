"""The two tables behind the sampler's noise, which nn/noise.py describes. They never change."""

import hashlib

import numpy as np

LIMB = 1 << 12
ROUNDS = 6
KEY_BYTES = 11  # eight of the seed, three of the position


def _constants(label: bytes, count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_256(label).digest(2 * count), "<u2") % LIMB


def key_table() -> np.ndarray:
    return _constants(b"qsample keys", KEY_BYTES * 256 * ROUNDS).reshape(-1, ROUNDS)


def round_table() -> np.ndarray:
    return _constants(b"qsample rounds", LIMB)


def by_name() -> dict[str, np.ndarray]:
    """Both, under the kernels' names for them and in their order."""
    return {"key_table": key_table(), "round_table": round_table()}

"""Floats that the native back ends hold in 16 bits."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

_CHECKED_AT_ONCE = 1 << 22


def narrowest(matrices: Sequence[np.ndarray]) -> np.dtype:
    """The type that floats are kept in: 16 bits if that loses nothing, as in the CPU's kernels."""

    def fits(matrix: np.ndarray, kind: np.dtype) -> bool:
        flat = matrix.reshape(-1)
        pieces = (flat[start : start + _CHECKED_AT_ONCE] for start in range(0, flat.size, _CHECKED_AT_ONCE))
        with np.errstate(over="ignore"):
            return matrix.dtype == kind or all(
                (piece.astype(kind).astype(np.float32) == piece).all() for piece in pieces
            )

    halves = sorted(map(np.dtype, (ml_dtypes.bfloat16, np.float16)), key=lambda kind: kind != matrices[0].dtype)
    return next((kind for kind in halves if all(fits(matrix, kind) for matrix in matrices)), np.dtype(np.float32))

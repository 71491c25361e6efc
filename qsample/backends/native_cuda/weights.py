"""A program's constants on the GPU. Each is uploaded once, when an operation first asks for it."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from qsample.backends.native_cuda.launches import Buffer, Constant
from qsample.errors import QsampleError

TYPES = {"float32": "float", "float16": "Float16", "bfloat16": "Bfloat16", "int8": "Int8"}  # the kernels' names
BLOCKS = (32, 64, 128, 256)  # whole passes of a tensor core, whose sum stays within 2^22
_CHECKED_AT_ONCE = 1 << 22
Upload = Callable[[Sequence[np.ndarray], np.dtype], Buffer]  # puts arrays one after another, in one type


class Matrix(NamedTuple):
    """One matrix, or the matrices of a mixture's experts."""

    weight: Buffer
    scales: Buffer | None
    rows: int
    columns: int
    bits: int  # 0 for floats
    block: int
    float_type: str  # of the scales, or else of the weights

    @property
    def constants(self) -> dict[str, Constant]:
        return {
            "rows": self.rows,
            "columns": self.columns,
            "bits": self.bits,
            "block": self.block,
            "Float": self.float_type,
        }


class Weights:
    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._vectors: dict[Hashable, Buffer] = {}
        self._matrices: dict[Hashable, Matrix] = {}

    def vector(self, key: Hashable, array: np.ndarray) -> Buffer:
        if key not in self._vectors:
            self._vectors[key] = self._upload([array], array.dtype)
        return self._vectors[key]

    def matrix(self, key: Hashable, weights: Sequence[np.ndarray], scales: Sequence[np.ndarray], bits: int) -> Matrix:
        if key not in self._matrices:
            self._matrices[key] = self._integers(weights, scales, bits) if scales else self._floats(weights)
        return self._matrices[key]

    def _floats(self, weights: Sequence[np.ndarray]) -> Matrix:
        kind, (rows, columns) = narrowest(weights), _one_shape(weights)
        return Matrix(self._upload(weights, kind), None, rows, columns, 0, 1, TYPES[kind.name])

    def _integers(self, weights: Sequence[np.ndarray], scales: Sequence[np.ndarray], bits: int) -> Matrix:
        rows, blocks, block_bytes = _one_shape(weights)
        if _one_shape(scales) != (rows, blocks):
            raise ValueError("a matrix and its scales differ in shape")
        if (block := block_bytes * 8 // bits) not in BLOCKS:
            raise QsampleError(f"native-cuda takes blocks of 32, 64, 128 or 256 weights, and this program has {block}")
        kind = np.result_type(*scales)
        on_gpu = self._upload(weights, np.dtype(np.uint8)), self._upload(scales, kind)
        return Matrix(*on_gpu, rows, blocks * block, bits, block, TYPES[kind.name])


def narrowest(matrices: Sequence[np.ndarray]) -> np.dtype:
    """The type that floats are kept in: 16 bits if that loses nothing, as on the CPU."""

    def fits(matrix: np.ndarray, kind: np.dtype) -> bool:
        flat = matrix.reshape(-1)
        pieces = (flat[start : start + _CHECKED_AT_ONCE] for start in range(0, flat.size, _CHECKED_AT_ONCE))
        with np.errstate(over="ignore"):
            return matrix.dtype == kind or all(
                (piece.astype(kind).astype(np.float32) == piece).all() for piece in pieces
            )

    halves = sorted(map(np.dtype, (ml_dtypes.bfloat16, np.float16)), key=lambda kind: kind != matrices[0].dtype)
    return next((kind for kind in halves if all(fits(matrix, kind) for matrix in matrices)), np.dtype(np.float32))


def _one_shape(arrays: Sequence[np.ndarray]) -> tuple[int, ...]:
    (shape,) = {array.shape for array in arrays}
    return shape

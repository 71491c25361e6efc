"""A program's constants on the GPU. Each is uploaded once, when an operation first asks for it."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from qsample.backends.narrowing import narrowest
from qsample.backends.native_cuda.launches import Buffer, Constant, divide_up
from qsample.errors import QsampleError

TYPES = {"float32": "float", "float16": "Float16", "bfloat16": "Bfloat16", "int8": "Int8"}  # the kernels' names
BLOCKS = (32, 64, 128, 256)  # whole passes of a tensor core, whose sum stays within 2^22
Arrays = Sequence[np.ndarray]
Upload = Callable[[Arrays, np.dtype], Buffer]  # puts arrays one after another, in one type


class Matrix(NamedTuple):
    """One matrix, or the matrices of a mixture's experts."""

    weight: Buffer
    scales: Buffer | None
    zeros: Buffer | None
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
            "has_zeros": self.zeros is not None,
            "Float": self.float_type,
        }

    @property
    def buffers(self) -> dict[str, Buffer | None]:
        return {"weight": self.weight, "scales": self.scales, "zeros": self.zeros}


class Weights:
    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._vectors: dict[Hashable, Buffer] = {}
        self._matrices: dict[Hashable, Matrix] = {}

    def vector(self, key: Hashable, array: np.ndarray) -> Buffer:
        if key not in self._vectors:
            self._vectors[key] = self._upload([array], array.dtype)
        return self._vectors[key]

    def matrix(self, key: Hashable, weights: Arrays, scales: Arrays, zeros: Arrays, bits: int) -> Matrix:
        if key not in self._matrices:
            self._matrices[key] = self._integers(weights, scales, zeros, bits) if scales else self._floats(weights)
        return self._matrices[key]

    def _floats(self, weights: Arrays) -> Matrix:
        kind, (rows, columns) = narrowest(weights), _one_shape(weights)
        return Matrix(self._upload(weights, kind), None, None, rows, columns, 0, 1, TYPES[kind.name])

    def _integers(self, weights: Arrays, scales: Arrays, zeros: Arrays, bits: int) -> Matrix:
        rows, blocks, block_bytes = _one_shape(weights)
        if _one_shape(scales) != (rows, blocks):
            raise ValueError("a matrix and its scales differ in shape")
        if zeros and (len(zeros), *_one_shape(zeros)) != (len(weights), rows, divide_up(blocks * bits, 8)):
            raise ValueError("a matrix and its zeros differ in shape")
        if (block := block_bytes * 8 // bits) not in BLOCKS:
            raise QsampleError(f"native-cuda takes blocks of 32, 64, 128 or 256 weights, and this program has {block}")
        kind, byte = narrowest(scales), np.dtype(np.uint8)
        on_gpu = self._upload(weights, byte), self._upload(scales, kind), self._upload(zeros, byte) if zeros else None
        return Matrix(*on_gpu, rows, blocks * block, bits, block, TYPES[kind.name])


def _one_shape(arrays: Arrays) -> tuple[int, ...]:
    (shape,) = {array.shape for array in arrays}
    return shape

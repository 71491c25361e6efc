"""The matrix of one of a program's `linear` or `lookup` operations, as numpy reads it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qsample.bundle.program import Program, Settings


class Matrix(NamedTuple):
    weight: np.ndarray
    scales: np.ndarray | None
    zeros: np.ndarray | None
    bits: int  # 0 for floats
    rows: int
    columns: int
    parts: int
    is_table: bool  # whether its rows are looked up
    is_gated: bool

    @classmethod
    def of(cls, operation: Settings, program: Program, constants: Mapping[str, np.ndarray]) -> "Matrix":
        def operand(name: str) -> np.ndarray:
            return constants[program.inputs[int(operation[name])].name]

        weight = operand("weight")
        bits = int(operation.get("bits", 8)) if weight.dtype == np.uint8 else 0
        scales, zeros = operand("scales") if bits else None, operand("zeros") if "zeros" in operation else None
        rows, columns = len(weight), weight[0].size * 8 // (bits or 8)
        is_table, is_gated = {"linear": False, "lookup": True}[str(operation["kind"])], "gate" in operation
        if is_gated and rows % 2:
            raise ValueError("a matrix with a gate must have an even number of rows")
        return cls(weight, scales, zeros, bits, rows, columns, int(operation.get("parts", 1)), is_table, is_gated)

    @property
    def outputs(self) -> int:
        """The width of the result, before any gate."""
        return self.columns if self.is_table else self.rows

    def read(self, first: int, count: int) -> np.ndarray:
        """Some of the rows, in float32."""
        rows = slice(first, first + count)
        if self.scales is None:
            return self.weight[rows].astype(np.float32)
        scales = self.scales[rows].astype(np.float32)  # [rows, blocks]
        zeros = np.full_like(scales, 1 << (self.bits - 1)) if self.zeros is None else self._unpacked(self.zeros[rows])
        centred = self._unpacked(self.weight[rows]) - zeros[:, : scales.shape[1], None]
        return (centred * scales[..., None]).reshape(count, -1)

    def _unpacked(self, packed: np.ndarray) -> np.ndarray:
        codes = packed if self.bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
        return codes.astype(np.float32)

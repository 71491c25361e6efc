"""One matrix as a quantized checkpoint stores it, whatever the format."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from qsample.exporter.quantize.model import BLOCKS
from qsample.exporter.quantize.rounding import Quantized


class Matrix(NamedTuple):
    """A weight is `(value - zero) * scale`, with the zero and the scale of its row and its column's group."""

    form: str  # what to call it in a notice
    values: Tensor  # [out, in]
    scales: Tensor  # [out, groups]
    groups: Tensor  # [in]: each column's group
    bits: int | None = None  # if the values are integers, which are then signed and held as int8
    zeros: Tensor | None = None  # [out, groups], like the values

    @classmethod
    def of_floats(cls, form: str, weights: Tensor) -> "Matrix":
        """A matrix in a form that is not a value times a scale."""
        return cls(form, weights, torch.ones(len(weights), 1), torch.zeros(weights.shape[1], dtype=torch.long))

    def floats(self) -> Tensor:
        values = self.values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if self.zeros is not None:
            values -= self.zeros[:, self.groups]
        return values.mul_(self.scales[:, self.groups])

    def with_rows(self, order: Tensor) -> "Matrix":
        zeros = None if self.zeros is None else self.zeros[order]
        return self._replace(values=self.values[order], scales=self.scales[order], zeros=zeros)

    def held(self) -> Quantized | None:
        """The same numbers in a form that a bundle stores, if there is one. A group becomes several blocks."""
        scales = self.scales if self.scales.dtype == torch.float16 else self.scales.float()
        if self.values.dtype == torch.float8_e4m3fn and scales.shape[1] == 1:
            return Quantized(self.values, scales.float().contiguous(), 8)
        if self.bits is None:
            return None
        zeros = self.zeros if self.zeros is not None and self.zeros.any() else None
        bits = 4 if self.bits <= 4 else 8
        for block in BLOCKS[f"int{bits}"]:
            groups = self.groups[::block]
            if torch.equal(groups.repeat_interleave(block), self.groups):
                zeros = None if zeros is None else zeros[:, groups]
                return Quantized(self.values.contiguous(), scales[:, groups], bits, zeros=zeros)
        return None


def groups_of(length: int, count: int, sizes: Iterable[int] = ()) -> Tensor:
    """The group of each of `length` places, which have `count` groups. The last may be short, by one of `sizes`."""
    even = [length // count] if count and length % count == 0 else []
    for size in [*sizes, *even]:
        if size > 0 and -(-length // size) == count:
            return torch.arange(length) // size
    raise ValueError(f"{count} scales do not divide its {length} rows or columns into groups")


def grouping(groups: Tensor) -> str:
    """What to call integers whose columns are in these groups."""
    if (groups.diff() < 0).any():
        return "groups in activation order"
    return f"groups of {int((groups == 0).sum())}" if groups.any() else "one group a row"


def in_blocks(
    form: str | None,
    values: Tensor,
    scales: Tensor,
    sizes: Iterable[tuple[int, int]] = (),
    bits: int | None = None,
    zeros: Tensor | None = None,
) -> Matrix:
    """A matrix with one scale, a scale for each row, or a grid of them whose blocks may have one of `sizes`."""
    if values.ndim != 2 or scales.ndim > 2:
        raise ValueError(f"it has the shape {list(values.shape)}, with scales of the shape {list(scales.shape)}")
    if scales.ndim < 2:
        scales = scales.reshape(-1, 1)
        if len(scales) not in (1, len(values)):
            raise ValueError(f"it has {len(scales)} scales for {len(values)} rows")
    sizes = list(sizes)
    rows = groups_of(values.shape[0], scales.shape[0], [height for height, _ in sizes])
    groups = groups_of(values.shape[1], scales.shape[1], [width for _, width in sizes])
    zeros = None if zeros is None else zeros.reshape(scales.shape)[rows]
    return Matrix(form or grouping(groups), values, scales[rows], groups, bits, zeros)

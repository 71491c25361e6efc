"""Round one matrix [out, in]: signed, symmetric, with a positive scale for each block of a row, as TensorRT needs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

FP8_MAX = 448
ROWS_BUDGET = 1 << 22  # the most elements that are worked on at once
# Fractions of the scale that just fits a block. Clipping its outliers rounds the rest more finely.
SHRINKS = {4: (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7), 8: (1.0,)}
DAMPING = 0.02


class Quantized(NamedTuple):
    values: Tensor  # [out, in] int8 or float8
    scales: Tensor  # [out, blocks], float16, or float32 for float8
    bits: int
    coarse: "Quantized | None" = None  # for a coarse head: the same matrix, mixed, in 4 bits
    zeros: Tensor | None = None  # [out, blocks] int8, subtracted from the values. Only a checkpoint brings them

    @property
    def block(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    @property
    def format(self) -> tuple[torch.dtype, int, int, torch.dtype, bool]:
        return self.values.dtype, self.bits, self.block, self.scales.dtype, self.zeros is not None

    @property
    def is_symmetric(self) -> bool:
        """Whether it has neither zero points nor negative scales, as is true of all that is rounded here."""
        return self.zeros is None and not (self.scales < 0).any()

    def with_blocks(self, values: Tensor, take: Callable[[Tensor], Tensor]) -> "Quantized":
        """A part of this matrix: its `values`, and what `take` makes of the scales and of the zero points."""
        return Quantized(values, take(self.scales), self.bits, zeros=None if self.zeros is None else take(self.zeros))

    def write_to(self, weight: Tensor) -> None:
        zeros = torch.zeros(len(weight), 1) if self.zeros is None else self.zeros
        for values, scales, zero, rows in zip(*_by_rows(self.values, self.scales, zeros, weight), strict=True):
            blocks = values.float().unflatten(1, (-1, self.block))
            rows.copy_(((blocks - zero[..., None]) * scales[..., None]).flatten(1))


def _by_rows(*matrices: Tensor) -> list[tuple[Tensor, ...]]:
    return [matrix.split(max(1, ROWS_BUDGET // matrices[0].shape[1])) for matrix in matrices]


def _round(weights: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (weights / scales).round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _search_scales(blocks: Tensor, bits: int, importance: Tensor | float = 1.0) -> Tensor:
    """[..., 1]: for each of `blocks`, the candidate scale with the least weighted squared error."""
    top = 2 ** (bits - 1)
    fitting = torch.maximum(blocks.amax(-1, True) / (top - 1), blocks.amin(-1, True) / -top).clamp(min=1e-7)
    candidates = torch.stack([fitting * shrink for shrink in SHRINKS[bits]]).half().float()
    if len(candidates) == 1:
        return candidates[0]
    errors = [((_round(blocks, s, bits) * s - blocks).square_() * importance).sum(-1, True) for s in candidates]
    return candidates.gather(0, torch.stack(errors).argmin(0, True))[0]


def to_fp8(weight: Tensor) -> Quantized:
    values, scales = torch.empty(weight.shape, dtype=torch.float8_e4m3fn), torch.empty(len(weight), 1)
    for rows, out, scale in zip(*_by_rows(weight, values, scales), strict=True):
        scale.copy_((rows.float().abs().amax(1, True) / FP8_MAX).clamp(min=1e-7))
        out.copy_((rows.float() / scale).clamp(-FP8_MAX, FP8_MAX))
    return Quantized(values, scales, 8)


def to_nearest(weight: Tensor, bits: int, block: int) -> Quantized:
    values, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), weight.shape[1] // block)
    for rows, out, scale in zip(*_by_rows(weight, values, scales), strict=True):
        blocks = rows.float().unflatten(1, (-1, block))
        found = _search_scales(blocks, bits)
        out.copy_(_round(blocks, found, bits).flatten(1))
        scale.copy_(found[..., 0])
    return Quantized(values, scales.half(), bits)


class Inputs(NamedTuple):
    """What error compensation needs to know of a projection's inputs."""

    energy: Tensor  # [in]: the mean square of each input
    order: Tensor  # [in]: the order in which the columns are rounded
    factor: Tensor  # [in, in]: the upper Cholesky factor of the inverse of their second moments, in that order

    @classmethod
    def of(cls, activations: Tensor, by_energy: bool = True) -> "Inputs":
        x = activations.flatten(0, -2).float()
        # A few tokens have activations a thousand times the rest, and would be all that the fit cared about.
        norms = x.norm(dim=1, keepdim=True).clamp(min=1e-12)
        x = x * (4 * norms.median() / norms).clamp(max=1)
        energy = x.square().mean(0)
        order = energy.argsort(descending=True) if by_energy else torch.arange(len(energy))
        x = x[:, order]
        moments = x.T @ x / len(x)
        moments.diagonal().add_(DAMPING * energy.mean() + 1e-12)
        moments = torch.cholesky_inverse(torch.linalg.cholesky(moments))
        return cls(energy, order, torch.linalg.cholesky(moments, upper=True))


def with_compensation(weight: Tensor, bits: int, block: int, inputs: Inputs, keeps_zeros: bool = False) -> Quantized:
    """Round column by column (GPTQ, Frantar et al., 2022)."""
    importance = (inputs.energy + DAMPING * inputs.energy.mean()).view(-1, block)
    scales = torch.cat(
        [_search_scales(rows.float().unflatten(1, (-1, block)), bits, importance) for rows in _by_rows(weight)[0]]
    )[..., 0]
    columns, by_block = weight.T[inputs.order].float(), scales.T.contiguous()  # [in, out], [blocks, out]
    values = torch.empty(columns.shape, dtype=torch.int8)
    order = inputs.order.tolist()

    def settle(i: int) -> Tensor:
        scale = by_block[order[i] // block]
        rounded = _round(columns[i], scale, bits)
        values[order[i]] = rounded.mul_(weight[:, order[i]] != 0) if keeps_zeros else rounded
        return rounded * scale

    compensated(columns, inputs.factor, settle)
    return Quantized(values.T.contiguous(), scales.half(), bits)


def compensated(columns: Tensor, factor: Tensor, settle: Callable[[int], Tensor]) -> None:
    """Fix each of `columns` [in, out] in turn at the value that `settle` gives, moving its error into the rest."""
    for start in range(0, len(columns), 128):  # errors reach the columns beyond a group in one product
        end = min(start + 128, len(columns))
        for i in range(start, end):
            columns[i].sub_(settle(i)).div_(factor[i, i])
            columns[i + 1 : end].addr_(factor[i, i + 1 : end], columns[i], alpha=-1)
        columns[end:].addmm_(factor[start:end, end:].T, columns[start:end], alpha=-1)

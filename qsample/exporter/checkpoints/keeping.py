"""Keep a quantized checkpoint's integers and scales wherever the targets can hold them, and say what became of it."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qsample.bundle.manifest import Weights
from qsample.exporter.checkpoints.stored import StoredWeights
from qsample.exporter.quantize.model import BLOCKS, Table
from qsample.exporter.quantize.rounding import Quantized, to_nearest
from qsample.exporter.targets import targets_of
from qsample.options import Options
from qsample.support import SUPPORT

_BLOCK = BLOCKS["int8"][0]


class _Found(NamedTuple):
    """How the checkpoint stores one matrix of the model."""

    form: str
    bits: int = 8
    exact: Quantized | None = None  # the same numbers in a form that the targets hold, if there is one


class Keeper:
    def __init__(self, stored: StoredWeights, options: Options, is_adapted: bool) -> None:
        self._stored, self._options, self._is_adapted = stored, options, is_adapted
        self._takes_zeros = all(SUPPORT[name].zero_points for name in options.targets)
        self._kept: set[int] = set()  # the ids of their values
        # How many matrices of each form take more bits than they had, are rounded a second time, or become floats.
        self._widened: Counter[str] = Counter()
        self._rounded: Counter[str] = Counter()
        self._as_floats: Counter[str] = Counter()

    def keep(self, weights: Sequence[Tensor], bits: int, is_table: bool) -> list[Quantized] | None:
        """What to store for one matrix, or for all of a stack of experts, which must share a format.

        `bits` is what `--quantize` would give them. None leaves them to that option, or else as floats.
        """
        mode, is_known = self._options.quantize, any(map(self._stored.was_quantized, weights))
        is_changed = self._is_adapted and not is_table and not any(map(self._stored.was_floats, weights))
        if not self._options.keeps_integers or not (is_known or is_changed):
            return None
        found = [self._find(weight, bits, is_table) for weight in weights]
        held = [each.exact for each in found if each.exact is not None]
        if len(held) == len(weights) and len({each.format for each in held}) == 1:
            self._kept |= {id(each.values) for each in held}
            self._widened.update(each.form for each in found if each.bits < held[0].bits == 8)
            return held
        if weights[0].shape[1] % _BLOCK:
            self._as_floats[f"rows of {weights[0].shape[1]}"] += len(weights)
            return None
        self._rounded.update(each.form for each in found)
        return None if mode else [to_nearest(weight, 8, _BLOCK) for weight in weights]

    def _find(self, weight: Tensor, bits: int, is_table: bool) -> _Found:
        if not (parts := self._stored.parts_of(weight)):
            return _Found("layers that the adapter changes" if self._is_adapted else "layers that loading rearranges")
        found = _Found(" with ".join(sorted({part.form for part in parts})), max(part.bits or 8 for part in parts))
        held = [each for part in parts if (each := part.held()) is not None]
        if len(held) < len(parts) or len({each.format for each in held}) > 1:
            return found
        whole, wants_fp8 = _stacked(held), self._options.quantize == "fp8" and not is_table
        if (whole.values.dtype != torch.int8) != wants_fp8 or whole.bits > bits:
            return found
        if is_table or not (self._takes_zeros or whole.is_symmetric):
            return found._replace(exact=_as_symmetric_bytes(whole))
        return found._replace(exact=whole)

    def report(self, table: Table) -> Weights:
        """What the manifest says of the weights. Warns of whatever the bundle does not have as the checkpoint does."""
        matrices = list({id(each.values): each for each in table.values()}.values())
        kept = [each for each in matrices if id(each.values) in self._kept]
        rounded = [each for each in matrices if id(each.values) not in self._kept]
        is_symmetric = all(each.is_symmetric for each in kept)
        weights = Weights(self._stored.scheme, len(kept), len(rounded), precision(rounded), is_symmetric)
        if changes := self._changes(kept):
            warnings.warn(f"this checkpoint is {weights.scheme}. {' '.join(changes)}", stacklevel=2)
        return weights

    def _changes(self, kept: list[Quantized]) -> list[str]:
        options, changes = self._options, []
        if not options.keeps_integers and not options.dequantize:
            cause = "--sparsity" if options.sparsity else f"--opset {options.opset}"
            changes.append(f"For {cause}, its weights are first widened to floats.")
        if self._widened:
            changes.append(f"Widened to 8 bits with no loss: {_listed(self._widened)}.")
        if self._rounded and options.quantize:
            changes.append(f"Rounded a second time, by --quantize {options.quantize}: {_listed(self._rounded)}.")
        elif self._rounded:
            changes.append(
                f"Widened to 8 bits, with a slight rounding that --dequantize avoids: {_listed(self._rounded)}."
            )
        if self._as_floats:
            changes.append(f"Widened to floats: {_listed(self._as_floats)}.")
        if any(each.values.dtype == torch.int8 for each in kept):
            for name in (name for name, target in targets_of(options).items() if target.rounds_again):
                changes.append(
                    f"--target {name} keeps only symmetric 4-bit blocks of 64, and rounds any other blocks again, "
                    "to 8 bits with a scale for each row."
                )
            if options.dtype != "float32" and any(str(each.scales.dtype) != f"torch.{options.dtype}" for each in kept):
                changes.append(f"A graph that computes in {options.dtype} rounds the scales to that type.")
        if self._stored.rounds_activations:
            changes.append("Its rounding of activations or of the cache is not applied.")
        return changes


def precision(matrices: Sequence[Quantized]) -> str | None:
    """The mode of `--quantize` that describes the coarsest of these matrices, if there are any."""
    modes = {f"int{each.bits}" if each.values.dtype == torch.int8 else "fp8" for each in matrices}
    return next((mode for mode in ("int4", "fp8", "int8") if mode in modes), None)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{form} ({n} {'matrix' if n == 1 else 'matrices'})" for form, n in counts.most_common())


def _stacked(parts: Sequence[Quantized]) -> Quantized:
    if len(parts) == 1:
        return parts[0]
    zeros = [part.zeros for part in parts if part.zeros is not None]
    values, scales = torch.cat([part.values for part in parts]), torch.cat([part.scales for part in parts])
    return Quantized(values, scales, parts[0].bits, zeros=torch.cat(zeros) if zeros else None)


def _as_symmetric_bytes(matrix: Quantized) -> Quantized | None:
    """The same weights in 8 bits with no zero points and no negative scales, if they fit, as any of 4 bits do."""
    blocks = matrix.values.unflatten(1, (-1, matrix.block)).short()
    if matrix.zeros is not None:
        blocks -= matrix.zeros[..., None]
    blocks *= matrix.scales.sign()[..., None].short()
    if blocks.min() < -128 or blocks.max() > 127:
        return None
    return Quantized(blocks.flatten(1).to(torch.int8), matrix.scales.abs(), 8)

"""LoRA adapters as the native kernels take them: for each operation, one update of its whole matrix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qsample.backends.narrowing import narrowest
from qsample.kernels import GROUP

ADAPTER = "adapter"  # the input, int32 [slots, 1], that has the index of each slot's adapter, or -1


class Factors(NamedTuple):
    """What an adapter adds to one module: `scale * b @ a`."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float


class Lora(NamedTuple):
    """What an adapter adds to an operation's matrix, as `Lora` in kernels/isa/isa.h."""

    a: np.ndarray  # [rank, the inputs padded to whole groups]: the modules' own, one below another
    b: np.ndarray  # [any, GROUP]
    scales: np.ndarray  # float32 [rank]
    bands: np.ndarray  # int32 [groups, 3]: for each group of outputs, its first rank, how many, and its first row of b


Adapter = Mapping[int, Lora]  # by the index of an operation


def joined(modules: Mapping[int, Factors], outputs: int, is_gated: bool) -> Lora:
    """One update from those of the modules, which are given by their first output. It has 16 bits if that is exact."""
    parts = sorted(modules.items(), key=lambda part: part[0])
    kind = narrowest([matrix for _, own in parts for matrix in (own.a, own.b)])
    a = np.concatenate([own.a.astype(kind) for _, own in parts])
    whole = np.zeros((outputs + 1, len(a)), kind)  # the last row is for the places that have no output
    starts, ends, rank = np.full(outputs + 1, len(a)), np.zeros(outputs + 1, int), 0
    for first, own in parts:
        rows = slice(first, first + len(own.b))
        starts[rows], ends[rows], rank = rank, rank + len(own.a), rank + len(own.a)
        whole[rows, rank - len(own.a) : rank] = own.b

    groups = _groups(outputs, is_gated)
    firsts = starts[groups].min(1)
    counts = np.maximum(ends[groups].max(1) - firsts, 0)
    places = np.cumsum(counts) - counts
    ranks = np.arange(counts.sum()) + np.repeat(firsts - places, counts)
    return Lora(
        np.pad(a, [(0, 0), (0, -a.shape[1] % GROUP)]),
        whole[np.repeat(groups, counts, axis=0), ranks[:, None]],
        np.concatenate([np.full(len(own.a), own.scale, np.float32) for _, own in parts]),
        np.stack([firsts, counts, places], axis=1).astype(np.int32),
    )


def by_operation(adapters: Sequence[Adapter]) -> dict[int, dict[int, Lora]]:
    """For each operation that any adapter changes, its updates by the adapter's index."""
    found: dict[int, dict[int, Lora]] = {}
    for index, adapter in enumerate(adapters):
        for operation, lora in adapter.items():
            found.setdefault(operation, {})[index] = lora
    return found


def _groups(outputs: int, is_gated: bool) -> np.ndarray:
    """The output at each place of the kernels' panels, or else `outputs`. A panel is two groups: with a gate, one from
    each half of the outputs."""
    halves = np.arange(outputs).reshape(2 if is_gated else 1, -1)
    padding = -halves.shape[1] % (2 * GROUP // len(halves))
    padded = np.pad(halves, [(0, 0), (0, padding)], constant_values=outputs)
    return padded.reshape(len(halves), -1, GROUP).swapaxes(0, 1).reshape(-1, GROUP)

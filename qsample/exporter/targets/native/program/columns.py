"""Tensors of a single token, in which each value is known only by the column of a native result that holds it.

A graph that decodes one token in one slot has fixed shapes. Moving its values about is then only moving their column
numbers, which numpy can do at export. An operation is needed only where something is computed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder
from qsample.exporter.targets.native.chains import add_operation

CONSTANT, EVERY_TOKEN, PICKED = range(3)  # which tokens a source has a row for
EXACT_INTEGERS = 1 << 24
_ARRANGED = "abcd"  # the operands of `arrange`


class Unfusable(Exception):
    """A node has no native form. The argument says what about it is the obstacle."""


@dataclass(frozen=True, eq=False)
class Columns:
    """A tensor that differs from token to token. The kernels hold it in float32, whatever its type."""

    numbers: np.ndarray  # for each value, its column. The columns of all sources are numbered in one sequence
    kind: str = "f"  # numpy's letter for its type: f, i or b

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    def __getitem__(self, index: Any) -> "Columns":
        return Columns(np.asarray(self.numbers[index]), self.kind)

    def of_kind(self, kind: str) -> "Columns":
        return Columns(self.numbers, kind)

    def reshape(self, *shape: int) -> "Columns":
        return Columns(self.numbers.reshape(shape), self.kind)

    def moved(self, source: int, target: int) -> "Columns":
        return Columns(np.moveaxis(self.numbers, source, target), self.kind)


Tensor = Columns | np.ndarray  # an array is a constant


class _Source(NamedTuple):
    value: ir.Value
    first: int  # the number of its first column
    width: int
    rows: int  # CONSTANT, EVERY_TOKEN or PICKED


class Emitter:
    """Adds native operations to a graph, and knows the columns of their results."""

    def __init__(self, graph: ir.Graph) -> None:
        self.add = Builder(graph)
        self._sources: list[_Source] = []
        self._arranged: dict[bytes, ir.Value] = {}

    def source(self, value: ir.Value, shape: Sequence[int], rows: int, kind: str = "f") -> Columns:
        first = self._sources[-1].first + self._sources[-1].width if self._sources else 0
        self._sources.append(_Source(value, first, int(np.prod(shape)), rows))
        return Columns(np.arange(first, first + self._sources[-1].width).reshape(shape), kind)

    def columns(self, tensor: Tensor) -> Columns:
        """`tensor` as columns, even if it is a constant."""
        if isinstance(tensor, Columns):
            return tensor
        if tensor.dtype.kind in "iu" and np.abs(tensor).max() > EXACT_INTEGERS:
            raise Unfusable("it computes with integers that float32 cannot hold")
        value = self.add.constant(tensor.astype(np.float32).ravel())
        return self.source(value, tensor.shape, CONSTANT, tensor.dtype.kind)

    def call(
        self,
        kind: str,
        operands: Mapping[str, Columns | ir.Value | None],
        shape: Sequence[int],
        outputs: Sequence[str] = ("out",),
        **settings: Any,
    ) -> tuple[Columns, Sequence[ir.Value]]:
        """Add an operation. Returns its result, of `shape`, and the successors of its state."""
        varying = [each for each in operands.values() if isinstance(each, Columns)]
        beside = self._anchor(np.concatenate([each.numbers.ravel() for each in varying])) if varying else None
        shares_constants = kind == "map"  # the others need a row for each token
        given = {
            name: self.operand(each, None if shares_constants else beside) if isinstance(each, Columns) else each
            for name, each in operands.items()
        }
        result, *successors = add_operation(self.add, kind, given, outputs, **settings)
        rows = PICKED if kind == "pick" else EVERY_TOKEN if beside is None else beside.rows
        return self.source(result, shape, rows), successors

    def by_rows(self, kind: str, operands: Mapping[str, Any], width: int, /, **settings: Any) -> Columns:
        """Add an operation that turns each last axis of its operands into one of `width`."""
        *leading, _ = next(each for each in operands.values() if isinstance(each, Columns)).shape
        parts: dict[str, Any] = {"parts": count} if (count := int(np.prod(leading))) > 1 else {}
        return self.call(kind, operands, [*leading, width], **parts, **settings)[0]

    def operand(self, tensor: Columns, beside: _Source | None = None) -> ir.Value:
        """A value whose row is `tensor`. If that is all constants, it gets the rows of `beside`, or else stays one."""
        numbers = tensor.numbers.ravel()
        owners = self._owners(numbers)
        whole = self._sources[owners[0]]
        if np.array_equal(numbers, whole.first + np.arange(whole.width)) and (whole.rows != CONSTANT or not beside):
            return whole.value
        anchor = self._anchor(numbers) or beside or whole
        key = numbers.tobytes() + bytes([anchor.rows])
        if key not in self._arranged:
            self._arranged[key] = self._arrange(numbers, owners, anchor)
        return self._arranged[key]

    def copy(self, tensor: Columns) -> Columns:
        numbers = tensor.numbers.ravel()
        owners = self._owners(numbers)
        anchor = self._anchor(numbers) or self._sources[owners[0]]
        return self.source(self._arrange(numbers, owners, anchor), tensor.shape, anchor.rows, tensor.kind)

    def _owners(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted([source.first for source in self._sources], numbers, "right") - 1

    def _anchor(self, numbers: np.ndarray) -> _Source | None:
        """One of the sources of these columns that has a row for each token."""
        sources = (self._sources[index] for index in np.unique(self._owners(numbers)))
        varying = [source for source in sources if source.rows != CONSTANT]
        if len({source.rows for source in varying}) > 1:
            raise Unfusable("it mixes the sampled positions with the others")
        return varying[0] if varying else None

    def _arrange(self, numbers: np.ndarray, owners: np.ndarray, anchor: _Source) -> ir.Value:
        used = list(dict.fromkeys([self._sources.index(anchor), *np.unique(owners).tolist()]))
        if len(used) > len(_ARRANGED):
            is_early = np.isin(owners, used[: len(_ARRANGED)])
            early, numbers = self._arrange(numbers[is_early], owners[is_early], anchor), numbers.copy()
            numbers[is_early] = self.source(early, [int(is_early.sum())], anchor.rows).numbers
            return self._arrange(numbers, self._owners(numbers), self._sources[-1])
        stretches: list[list[int]] = []  # operand, first column, step, count
        for owner, number in zip(owners.tolist(), numbers.tolist(), strict=True):
            operand, column = used.index(owner), number - self._sources[owner].first
            last = stretches[-1] if stretches and stretches[-1][0] == operand else None
            if last and last[3] == 1:
                last[2:] = column - last[1], 2
            elif last and column == last[1] + last[2] * last[3]:
                last[3] += 1
            else:
                stretches.append([operand, column, 1, 1])
        operands = {name: self._sources[index].value for name, index in zip(_ARRANGED, used, strict=False)}
        operands["stretches"] = self.add.constant(np.array(stretches, np.int32))
        return add_operation(self.add, "arrange", operands)[0]

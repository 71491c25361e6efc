"""The launches of one bucket's step, while they are being made from a program's operations."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from qsample.backends.native_cuda.adapters import Updates
from qsample.backends.native_cuda.launches import (
    WARP,
    Argument,
    Buffer,
    Call,
    Constant,
    Launch,
    Pointer,
    divide_up,
    power_of_two,
)
from qsample.backends.native_cuda.step import COUNT_AT, Bucket
from qsample.backends.native_cuda.weights import Matrix, Weights
from qsample.backends.page_layout import PageLayout
from qsample.bundle.program import Program
from qsample.kernels import GROUP

TOKENS, PICKS = COUNT_AT
Operation = Mapping[str, Any]
INDEX = "index"  # the setting that gives an operation its place in the program
RANKS_OF_A_BLOCK = 8  # rows of an adapter's A
MOST_CALLS = 24  # in one launch
WIDE = 1 << 14  # columns, from which several blocks share a row


class Value(NamedTuple):
    """An operand: a row of floats for each token, or for each pick, or one row that all of them share."""

    buffer: Buffer
    width: int
    rows: str | None  # TOKENS, PICKS or None
    made_in: int = -1  # the number of the launch that writes it
    first_column: int = 0  # where its reader begins

    @property
    def start(self) -> Pointer:
        return Pointer(self.buffer, 4 * self.first_column)

    @property
    def own_row(self) -> Pointer:
        return self.start._replace(follows_row=self.rows is not None)


class Model(NamedTuple):
    """A program, and the memory that outlasts its steps."""

    program: Program
    constants: Mapping[str, np.ndarray]
    weights: Weights
    step: Buffer
    latest: Buffer  # by slot: the token that it drew last
    state: Mapping[str, tuple[Buffer, tuple[int, ...]]]  # with the shape of a slot's part
    layout: PageLayout
    pages: list[Buffer]  # by group
    tables: list[Buffer]
    arrivals: Buffer  # counters for attention
    updates: Mapping[int, Updates] = MappingProxyType({})  # by the index of an operation
    adapters: Buffer | None = None  # by slot: the index of its own, or -1


class Schedule:
    def __init__(self, model: Model, bucket: Bucket, given: Mapping[str, Value]) -> None:
        """`given` is the inputs that each step uploads."""
        self.model, self.bucket, self._given = model, bucket, given
        self.launches: list[Launch] = []
        self.results: dict[int, Value] = {}  # by operand
        self._open: dict[int, str] = {}  # the launches that more calls can join, and what their rows are

    def capacity(self, rows: str | None) -> int:
        if rows is None:
            raise ValueError("an operation has only constant operands")
        return self.bucket.tokens if rows == TOKENS else self.bucket.picks

    def count_of(self, rows: str | None) -> Pointer:
        return Pointer(self.model.step, COUNT_AT[str(rows)])

    def result(self, width: int, rows: str | None, made_in: int) -> Value:
        return Value(Buffer.scratch(4 * width, self.capacity(rows)), width, rows, made_in)

    def add(self, launch: Launch) -> None:
        self.launches.append(launch)

    def next_result(self, width: int, rows: str | None) -> Value:
        """For the launch that is added next to write."""
        return self.result(width, rows, len(self.launches))

    def joinable(self, rows: str | None, earliest: int) -> int | None:
        """The first launch from `earliest` on that could take one more operation on these rows."""
        return next((number for number, own in self._open.items() if number >= earliest and own == rows), None)

    def by_row(
        self,
        function: str,
        constants: Mapping[str, Constant],
        operands: Mapping[str, Value | Argument],
        width: int,
        *,
        rows: str | None = None,
        after: int = -1,
        spreads: bool = False,
    ) -> Value:
        """Add an operation on each row, to the first launch that has its operands and is later than `after`.

        `spreads` says that its columns do not depend on one another.
        """
        values = [each for each in operands.values() if isinstance(each, Value)]
        rows = rows or same_rows(*values)
        is_spread = spreads and width >= WIDE
        number = None if is_spread else self.joinable(rows, max([after + 1, *(each.made_in for each in values)]))
        if number is None:
            number, blocks = len(self.launches), divide_up(width, 1024) if is_spread else 1
            self.add(Launch([], (self.capacity(rows), blocks), WARP, self.count_of(rows)))
            if not is_spread:
                self._open[number] = str(rows)
        launch, result = self.launches[number], self.result(width, rows, number)
        arguments = {name: each.own_row if isinstance(each, Value) else each for name, each in operands.items()}
        launch.calls.append(Call(function, constants, arguments | {"out": result.own_row}))
        widest = max([width, *(each.width for each in values)])
        launch.threads = max(launch.threads, min(256, power_of_two(widest // 2)))
        if len(launch.calls) == MOST_CALLS:
            del self._open[number]
        return result

    def updates(self, operation: Operation) -> Updates | None:
        return self.model.updates.get(operation[INDEX])

    def shrunk(self, updates: Updates, x: Value, columns: int, *, is_table: bool = False) -> Value:
        """Add a launch that gives each row of `x` its adapter, and its product with that adapter's A."""
        result = self.next_result(1 + updates.rank, x.rows)
        constants = {"columns": columns, "of_picks": x.rows == PICKS, "is_table": is_table}
        arguments: dict[str, Argument] = {"step": self.model.step, "by_slot": self.model.adapters}
        arguments |= {"loras": updates.loras, "x": x.own_row, "out": result.own_row}
        grid = self.capacity(x.rows), divide_up(updates.rank, RANKS_OF_A_BLOCK)
        self.add(Launch([Call("shrink", constants, arguments)], grid, RANKS_OF_A_BLOCK * GROUP, self.count_of(x.rows)))
        return result

    def value(self, operand: Any) -> Value:
        index, inputs = int(operand), self.model.program.inputs
        if index >= len(inputs):
            return self.results[index]
        if inputs[index].stored is None:
            return self._given[inputs[index].name]
        (width,) = self.array(index).shape
        return Value(self.model.weights.vector(index, self.array(index)), width, None)

    def columns(self, operation: Operation, name: str) -> Value:
        """An operand that is read from the column that the setting `NAME_at` gives."""
        return self.value(operation[name])._replace(first_column=int(operation.get(f"{name}_at", 0)))

    def array(self, operand: Any) -> np.ndarray:
        return self.model.constants[self.model.program.inputs[int(operand)].name]

    def vector(self, operand: Any) -> Buffer | None:
        return None if operand is None else self.model.weights.vector(operand, self.array(operand))

    def matrix(self, operation: Operation, suffixes: tuple[str, ...] = ("",)) -> Matrix:
        weights = [operation[f"weight{suffix}"] for suffix in suffixes]
        scales = [operation[f"scales{suffix}"] for suffix in suffixes if self.array(weights[0]).dtype == np.uint8]
        zeros = [operation[f"zeros{suffix}"] for suffix in suffixes if scales and f"zeros{suffix}" in operation]
        bits = int(operation.get("bits", 8))
        arrays = [[*map(self.array, operands)] for operands in (weights, scales, zeros)]
        return self.model.weights.matrix((*weights, *scales, *zeros, bits), arrays[0], arrays[1], arrays[2], bits)


def same_rows(*values: Value | None) -> str | None:
    found = {each.rows for each in values if each and each.rows}
    if len(found) > 1:
        raise ValueError("an operation has operands of tokens and of picks")
    return next(iter(found), None)

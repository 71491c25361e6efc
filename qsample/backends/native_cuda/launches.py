"""A kernel launch: the functions of kernels/cuda that it calls, its text for the compiler, and its arguments."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import xxhash

WARP = 32


@dataclass(eq=False)
class Buffer:
    """Memory on the GPU. Scratch memory gets its address once every launch that uses it is known."""

    row_bytes: int = 0
    rows: int = 0
    address: int = 0
    is_scratch: bool = False

    @classmethod
    def scratch(cls, row_bytes: int, rows: int) -> "Buffer":
        return cls(row_bytes, rows, is_scratch=True)


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int = 0
    follows_row: bool = False  # whether each block gets the address of its own row


class Member(NamedTuple):
    """A member of one of the kernels' enumerations."""

    enumeration: str
    name: str


Constant = bool | int | float | Member | str  # a string is the name of a type
Argument = Buffer | Pointer | int | None  # None is a null pointer


class Call(NamedTuple):
    function: str
    constants: Mapping[str, Constant]  # the members of its `Op`
    arguments: Mapping[str, Argument]  # the members of its parameter, in their order


class Kernel(NamedTuple):
    function: str  # the last that it calls
    name: str
    text: str


@dataclass
class Launch:
    calls: list[Call]
    grid: tuple[int, int]
    threads: int
    live_rows: Pointer | None = None  # if each block takes a row through all the calls: where the step counts those

    def arguments(self) -> Iterator[Pointer | int]:
        given = [self.live_rows, *(argument for call in self.calls for argument in call.arguments.values())]
        return (Pointer(each) if isinstance(each, Buffer) else each for each in given if each is not None)

    def words(self) -> np.ndarray:
        """The kernel's one parameter."""
        values = [each if isinstance(each, int) else each.buffer.address + each.offset for each in self.arguments()]
        return np.array(values, np.uint64)

    @cached_property
    def kernel(self) -> Kernel:
        """Launches that differ only in their arguments and their grid, as those of two layers do, share one."""
        calls = tuple(
            (call.function, tuple(call.constants.items()), tuple(_strides(call.arguments))) for call in self.calls
        )
        return _kernel(calls, self.threads, self.live_rows is not None)


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _strides(arguments: Mapping[str, Argument]) -> Iterator[tuple[str, int]]:
    for name, each in arguments.items():
        if each is not None:
            yield name, each.buffer.row_bytes if isinstance(each, Pointer) and each.follows_row else 0


_Form = tuple[str, tuple[tuple[str, Constant], ...], tuple[tuple[str, int], ...]]


@cache
def _kernel(calls: tuple[_Form, ...], threads: int, is_by_rows: bool) -> Kernel:
    name = f"{calls[-1][0]}_{xxhash.xxh3_64_hexdigest(repr((calls, threads, is_by_rows)).encode())}"
    types, statements, count = [], [], int(is_by_rows)
    for number, (function, constants, strides) in enumerate(calls):
        types.append(f"struct {name}_{number} {{ {' '.join(_declaration(*each) for each in constants)} }};")
        members = [
            f".{member} = arguments.items[{at}]" + f".row(blockIdx.x, {stride})" * bool(stride)
            for at, (member, stride) in enumerate(strides, count)
        ]
        statements.append(f"{function}<{name}_{number}>({{{', '.join(members)}}});")
        count += len(strides)
    body = "\n    __syncthreads();\n    ".join(statements)
    if is_by_rows:
        body = f"if (!has_a_row(arguments.items[0])) return;\n    {body}"
    return Kernel(
        calls[-1][0],
        name,
        "\n".join([*types, f"KERNEL({name}, {threads}, {count}) {{\n    let_the_next_begin();\n    {body}\n}}\n"]),
    )


def _declaration(name: str, value: Constant) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    if isinstance(value, Member):
        if not value.name.isidentifier():  # it comes from a bundle
            raise ValueError(f"{value.name!r} is no {value.enumeration}")
        return f"static constexpr auto {name} = {value.enumeration}::{value.name};"
    if isinstance(value, float):
        if not math.isfinite(np.float32(value)):
            raise ValueError(f"{name} is not finite")
        return f"static constexpr float {name} = {float(np.float32(value)).hex()}f;"
    return f"static constexpr int {name} = {int(value)};"

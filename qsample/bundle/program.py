"""A bundle's program: a whole step, from ids to tokens, as one list of operations (see docs/reference/program.md)."""

import math
import mmap
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy "bfloat16")
import msgspec
import numpy as np

from qsample.bundle.folder import Bundle
from qsample.errors import QsampleError, first_line

PROGRAM = "program.json"
VERSION = 1  # of this file's format. A later release reads every earlier one
ALIGNMENT = 16  # of a tensor in its file, in bytes
DTYPES = ("float32", "float16", "bfloat16", "uint8", "uint16", "int32")
Settings = dict[str, int | float | str]


class Stored(msgspec.Struct):
    file: str
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Input(msgspec.Struct, omit_defaults=True):
    name: str
    stored: Stored | None = None  # None for one of the graph's inputs, or for `logits`


class Module(msgspec.Struct):
    """A module of the source model, whose weight is some rows of an operation's matrix."""

    name: str  # its path in transformers' text model
    operation: int  # an index into `operations`
    first_row: int
    rows: int


class Program(msgspec.Struct):
    version: int
    inputs: list[Input]
    operations: list[Settings]  # an operand counts through `inputs`, and then through the operations' results
    outputs: list[str]
    sampler_inputs: list[Input]
    sampler: Settings
    modules: list[Module] = []  # those that an adapter can change


def read_program(bundle: Bundle) -> tuple[Program, dict[str, np.ndarray]]:
    """The program, and its constants by name. Those are mapped from their files, and take memory only when read."""
    assert bundle.manifest.program is not None
    if bundle.manifest.program.version > VERSION:
        raise QsampleError(f"{bundle.path / PROGRAM} is from a later qsample. Upgrade, or use --backend onnxruntime.")
    maps: dict[Path, mmap.mmap] = {}

    def constant(stored: Stored) -> np.ndarray:
        path = bundle.file(stored.file)
        if path not in maps:
            with path.open("rb") as file:
                maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if stored.dtype not in DTYPES or stored.offset % ALIGNMENT or min(stored.shape, default=0) < 1:
            raise ValueError(f"a tensor in {stored.file} has a type, place or shape that the kernels do not take")
        return np.frombuffer(maps[path], stored.dtype, math.prod(stored.shape), stored.offset).reshape(stored.shape)

    try:
        program = msgspec.json.decode(bundle.file(PROGRAM).read_bytes(), type=Program)
        given = [*program.inputs, *program.sampler_inputs]
        return program, {each.name: constant(each.stored) for each in given if each.stored}
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise bundle.damaged(f"{PROGRAM}: {first_line(error)}") from error

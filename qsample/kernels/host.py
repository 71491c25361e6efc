"""The kernels' operators with no runtime around them. This is the other side of hosts/standalone.c."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_int, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qsample import kernels
from qsample.errors import QsampleError

MAX_RANK, ERROR_BYTES = 6, 200
_TYPES = {"float32": 1, "uint8": 2, "uint16": 4, "int32": 6, "bool": 9, "float16": 10, "bfloat16": 16}


class Run(NamedTuple):
    """One slot's tokens in a flat step, as slots.h has it."""

    slot: int
    start: int  # the position of the first token
    length: int
    drafts: int  # how many of the last tokens are drafts
    picks: int  # how many of the last tokens need logits
    first_row: int
    first_pick: int


class Use(IntEnum):
    CONSTANT = 0
    INPUT = 1
    STATE = 2  # it is updated in place
    OUTPUT = 3
    GROWS = 4  # a float32 output, whose memory the library finds


class _Attribute(Structure):
    _fields_ = (("name", c_char_p), ("text", c_char_p), ("number", c_double))


class Array(Structure):
    """What the operators see of a numpy array. They look at it afresh in each run."""

    _fields_ = (
        *(("data", c_void_p), ("bytes", c_int64), ("shape", c_int64 * MAX_RANK)),
        *(("type", c_int32), ("rank", c_int32), ("use", c_int32)),
    )

    def __init__(self, use: Use, array: np.ndarray | None = None) -> None:
        super().__init__(type=_TYPES["float32"], use=use)
        if array is not None:
            self.point_at(array)

    def point_at(self, array: np.ndarray) -> None:
        assert array.flags.c_contiguous
        self._kept_alive = array
        self.data, self.bytes, self.type = array.ctypes.data, array.nbytes, _TYPES[array.dtype.name]
        self.rank, self.shape = array.ndim, array.shape[:MAX_RANK]

    def let_go(self) -> None:
        """Forget a constant that the operators have copied."""
        self.data = self.bytes = 0
        del self._kept_alive

    def grown(self) -> np.ndarray:
        """The rows of an output that grows. They are valid until the next run."""
        return np.ctypeslib.as_array(ctypes.cast(self.data, POINTER(ctypes.c_float)), self.shape[1 : self.rank])


class FlatStep(Structure):
    _fields_ = (
        *(("runs", c_void_p), ("ids", c_void_p), ("run_count", c_int64), ("slots", c_int64)),
        *(("one", c_int64), ("tokens", c_int64), ("another_one", c_int64), ("picked", c_int64)),
    )


@cache
def _library(path: str) -> Any:
    library, arrays = ctypes.CDLL(path), (POINTER(POINTER(Array)), c_int)
    signatures = {
        "open_threads": (c_void_p, c_int, c_int),
        "close_threads": (None, c_void_p),
        "open_operator": (c_void_p, c_char_p, POINTER(_Attribute), c_int, *arrays, *arrays, c_void_p, c_char_p),
        "close_operator": (None, c_void_p),
        "run_operator": (c_bool, c_void_p, POINTER(FlatStep), c_char_p),
    }
    for name, (result, *parameters) in signatures.items():
        function = getattr(library, f"qsample_{name}")
        function.restype, function.argtypes = result, parameters
    return library


class Host:
    """Some operators, and the threads that they share. One thread at a time may use it."""

    def __init__(self, threads: int, spin_microseconds: int) -> None:
        self._library = _library(str(kernels.library()))
        self._threads = self._library.qsample_open_threads(threads, spin_microseconds)
        self._error = ctypes.create_string_buffer(ERROR_BYTES)
        self._opened: dict[int, object] = {}  # each operator, and the arrays that it must not outlive
        if not self._threads:
            raise MemoryError

    def open(
        self, name: str, settings: Mapping[str, int | float | str], inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> int:
        """Make an operator, and return its handle."""
        attributes = [
            _Attribute(key, value.encode(), 0) if isinstance(value, str) else _Attribute(key, None, value)
            for key, value in sorted((key.encode(), value) for key, value in settings.items())
        ]
        given, made = ((POINTER(Array) * len(each))(*map(ctypes.pointer, each)) for each in (inputs, outputs))
        listed = (_Attribute * len(attributes))(*attributes)
        handle = self._library.qsample_open_operator(
            name.encode(), listed, len(listed), given, len(given), made, len(made), self._threads, self._error
        )
        if not handle:
            raise self._failure()
        self._opened[handle] = given, made
        return handle

    def run(self, handle: int, step: FlatStep | None) -> None:
        if not self._library.qsample_run_operator(handle, step, self._error):
            raise self._failure()

    def close(self) -> None:
        while self._opened:
            handle, _arrays = self._opened.popitem()
            self._library.qsample_close_operator(handle)
        self._library.qsample_close_threads(self._threads)

    def _failure(self) -> QsampleError:
        return QsampleError(f"the kernels refuse the program: {self._error.value.decode(errors='replace')}")

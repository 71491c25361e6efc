"""The native CPU kernels: a C library of ONNX Runtime operators, which `pip install` builds if it finds a compiler."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from qsample.errors import QsampleError

DOMAIN = "qsample"
VERSION = "3"  # The version of the operators. A later library runs the graphs of every earlier one.
GROUP = 16  # positions that the key cache keeps together
SEGMENT = 128  # positions that attention takes together. A ring is whole segments.
PLAIN = "plain"  # the instruction set of the reference, which is slower than ONNX Runtime's own kernels
NOT_BUILT = "the native kernels were not built: install GCC or Clang, then qsample again"


@cache
def library() -> Path | None:
    found = find_spec(f"{__name__}.library")
    return Path(found.origin) if found and found.origin else None


def instruction_set() -> str:
    """What a session that is opened now will use."""
    if library() is None:
        raise QsampleError(NOT_BUILT, field="backend")
    ask = ctypes.CDLL(str(library())).qsample_instruction_set
    ask.restype = ctypes.c_char_p
    name = ask()
    if name is None:
        raise QsampleError("QSAMPLE_ISA must be avx512, avx512bw, avx2, neon or plain, and one that this CPU has")
    return str(name.decode())

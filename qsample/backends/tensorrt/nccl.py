"""NCCL's communicator for the shards of a stage, in the form that TensorRT takes it."""

import ctypes
import importlib
from typing import Any

from qsample.backends import Group
from qsample.errors import QsampleError, first_line

_TYPE_NAME = b"ncclComm_t"  # a capsule keeps only a pointer to its name, so the name must stay alive


def _library() -> Any:
    try:
        return importlib.import_module("nccl.core")
    except ImportError as error:
        raise QsampleError(f"shards on GPUs need NCCL ({first_line(error)}): install the extra `nccl`") from error


def invite() -> bytes:
    return bytes(_library().get_unique_id())


class Communicator:
    """One shard's communicator. Making it needs the device's context current, and waits for the other shards."""

    def __init__(self, group: Group) -> None:
        nccl = _library()
        self._owner = nccl.Communicator.init(group.size, group.shard, nccl.UniqueId.from_bytes(group.invitation))
        self.capsule = as_capsule(self._owner.ptr)


def as_capsule(address: int) -> object:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return signature(("PyCapsule_New", ctypes.pythonapi))(address, _TYPE_NAME, None)

"""What a forked child does with the back ends that it inherits. It has their memory, and none of their threads."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qsample.errors import QsampleError

if TYPE_CHECKING:
    from qsample.backends.state import Backend

ADVICE = "Load the model after the fork, or use spawn."
_opened_by: "weakref.WeakKeyDictionary[Backend, int]" = weakref.WeakKeyDictionary()  # the process's id


def opened_here(backend: "Backend") -> "Backend":
    _opened_by[backend] = os.getpid()
    return backend


def check_usable(backend: "Backend") -> None:
    if not backend.survives_fork and _opened_by[backend] != os.getpid():
        raise QsampleError(f"this process was forked from the one that holds the model's back end. {ADVICE}")


def finalize(owner: object, function: Callable[..., None], *arguments: Any) -> Callable[[], None]:
    """Call `function` when `owner` is collected, except in a forked child, where the resource is its parent's."""
    process = os.getpid()
    return weakref.finalize(owner, lambda: function(*arguments) if os.getpid() == process else None)


def never_free(*inherited: object) -> None:
    """Leak these objects, even at exit. Freeing a runtime would wait for threads that the child does not have."""
    for each in inherited:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: never_free(*_opened_by))

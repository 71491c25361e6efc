"""Back ends: what runs a graph and holds its retained state. Vendor libraries are imported only when chosen."""

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from qsample.errors import ParameterError
from qsample.params import check_int

if TYPE_CHECKING:
    import numpy as np

    from qsample.bundle import Bundle

MAX_SLOTS = 1 << 16
Arrays = Mapping[str, "np.ndarray"]
Step = Callable[[Arrays], Arrays]
_CLASSES = {"onnxruntime": "onnxruntime.OnnxRuntimeBackend", "torch": "torch.TorchBackend"}
NAMES = ("auto", *_CLASSES)


class Backend(Protocol):
    def bind(self, rows: range, inputs: Arrays) -> Step:
        """Prepare to run the slots `rows`.

        The step reads `inputs` afresh at each call, so the caller refills them in place. Its own argument holds the
        inputs that move between calls. What it returns is valid until the next call.
        """

    def copy(self, source: int, target: int, length: int) -> None:
        """Give one slot another's penalty state and the first `length` entries of its cache."""

    def clear(self, slot: int) -> None:
        """Zero a slot's state. After a failure its cache may hold NaN, which an attention mask does not hide."""


def open_backend(name: str, bundle: "Bundle", slots: int, threads: int | None) -> Backend:
    module, _, cls = _CLASSES["onnxruntime" if name == "auto" else name].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), cls)(bundle, slots, threads)


def check_settings(name: str, slots: int, threads: int | None) -> None:
    if name not in NAMES:
        raise ParameterError(f"backend must be one of {', '.join(NAMES)}, got {name!r}")
    check_int("slots", slots, 1, MAX_SLOTS)
    if threads is not None:
        check_int("threads", threads, 1, 1024)

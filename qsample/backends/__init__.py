"""Back ends: what runs a graph and holds its retained state. Vendor libraries are imported only when chosen."""

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from qsample.params import check_choice, check_int

if TYPE_CHECKING:
    import numpy as np

    from qsample.bundle import Bundle

MAX_SLOTS = 1 << 16
Arrays = Mapping[str, "np.ndarray"]
Step = Callable[[Arrays], Arrays]
_CLASSES = {
    "onnxruntime": "onnxruntime.OnnxRuntimeBackend",
    "openvino": "openvino.OpenVinoBackend",
    "torch": "torch.TorchBackend",
}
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


class Setup(NamedTuple):
    slots: int
    threads: int | None = None
    logits: bool = False  # also return the model's logits, if the back end can: for verification


def resolve(name: str, bundle: "Bundle") -> str:
    return "onnxruntime" if name == "auto" else name


def open_backend(name: str, bundle: "Bundle", setup: Setup) -> Backend:
    module, _, cls = _CLASSES[resolve(name, bundle)].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), cls)(bundle, setup)


def check_settings(name: str, slots: int, threads: int | None) -> None:
    check_choice("backend", name, NAMES)
    check_int("slots", slots, 1, MAX_SLOTS)
    if threads is not None:
        check_int("threads", threads, 1, 1024)

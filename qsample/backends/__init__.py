"""Back ends: what runs a graph and holds its retained state. Vendor libraries are imported only when chosen."""

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from qsample.errors import QsampleError
from qsample.params import check_choice, check_int

if TYPE_CHECKING:
    import numpy as np

    from qsample.bundle import Bundle

MAX_SLOTS = 1 << 16
Arrays = Mapping[str, "np.ndarray"]
Step = Callable[[Arrays], Arrays]
_CLASSES = {
    "onnxruntime": "onnxruntime.OnnxRuntimeBackend",
    "onnxruntime-cuda": "onnxruntime_gpu.CudaProviderBackend",
    "onnxruntime-tensorrt": "onnxruntime_gpu.TensorRTProviderBackend",
    "openvino": "openvino.OpenVinoBackend",
    "tensorrt": "tensorrt.TensorRTBackend",
    "torch": "torch.TorchBackend",
    "torch-cuda": "torch.TorchCudaBackend",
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

    def set_history(self, slot: int, history: Sequence["np.ndarray"]) -> None:
        """Replace a slot's penalty state: a row for each of `signature.HISTORY`."""

    def clear(self, slot: int) -> None:
        """Zero a slot's state. After a failure its cache may hold NaN, which an attention mask does not hide."""


class Setup(NamedTuple):
    slots: int
    threads: int | None = None
    logits: bool = False  # also return the model's logits, if the back end can: for verification
    shares_cores: bool = False  # with another graph, so idle threads must not spin


def resolve(name: str, bundle: "Bundle", slots: int = 1) -> str:
    """What `auto` stands for: TensorRT if the bundle has a plan that this machine's GPU can run, else the CPU."""
    if name != "auto":
        return name
    from qsample.backends import plan

    if not (bundle.path / plan.PLAN).exists() or not plan.has_gpu():
        return "onnxruntime"
    try:
        plan.check_plan(plan.import_tensorrt(), bundle, slots)
    except QsampleError as reason:
        warnings.warn(f"running on the CPU: {reason}", stacklevel=2)
        return "onnxruntime"
    return "tensorrt"


def open_backend(name: str, bundle: "Bundle", setup: Setup) -> Backend:
    name = resolve(name, bundle, setup.slots)
    module, _, cls = _CLASSES[name].partition(".")
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), cls)(bundle, setup)
    except ModuleNotFoundError as error:
        raise QsampleError(f"the {name} back end needs {error.name}, which is not installed") from error


def check_settings(name: str, slots: int, threads: int | None) -> None:
    check_choice("backend", name, NAMES)
    check_int("slots", slots, 1, MAX_SLOTS)
    if threads is not None:
        check_int("threads", threads, 1, 1024)

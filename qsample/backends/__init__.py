"""Back ends: what runs a graph and holds its retained state. Vendor libraries are imported only when chosen."""

import importlib
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from qsample import kernels
from qsample.backends import forks
from qsample.errors import ParameterError, QsampleError
from qsample.params import check_choice, check_int

if TYPE_CHECKING:
    import numpy as np

    from qsample.backends.state import Backend
    from qsample.bundle import Bundle

MAX_SLOTS = 1 << 16
Arrays = Mapping[str, "np.ndarray"]
Step = Callable[[Arrays], Arrays]
_CLASSES = {
    "native": "native.NativeBackend",
    "onnxruntime": "onnxruntime.OnnxRuntimeBackend",
    "onnxruntime-cuda": "onnxruntime_gpu.CudaProviderBackend",
    "onnxruntime-tensorrt": "onnxruntime_gpu.TensorRTProviderBackend",
    "openvino": "openvino.OpenVinoBackend",
    "qnn": "qnn.QnnBackend",
    "tensorrt": "tensorrt.TensorRTBackend",
    "torch": "torch.TorchBackend",
    "torch-cuda": "torch.TorchCudaBackend",
    "webgpu": "webgpu.WebGpuBackend",
}
# The back end that each of these targets is for.
_OF_TARGET = {
    "tensorrt": "tensorrt",
    "cuda": "onnxruntime-cuda",
    "npu": "qnn",
    "webgpu": "webgpu",
    "openvino": "openvino",
}
NAMES = ("auto", *_CLASSES)


class Group(NamedTuple):
    """A shard's place among those of its stage."""

    shard: int
    size: int
    invitation: Any  # from the first of them: how they find each other
    host: str  # this one's own address


class Setup(NamedTuple):
    slots: int
    threads: int | None = None
    logits: bool = False  # also return the model's logits, if the back end can: for verification
    shares_cores: bool = False  # with another graph, so idle threads must not spin
    brief: bool = False  # it will take a few short steps, so memory counts for more than speed: for the export's check
    device: str | None = None  # of OpenVINO's
    ray: str | None = None  # the address of the cluster for a split model's ranks
    group: Group | None = None


def resolve(name: str, bundle: "Bundle", slots: int = 1) -> str:
    """What `auto` stands for: the fastest back end that the bundle has a graph for and this machine can run."""
    if name != "auto":
        return name
    from qsample.backends import installs, plan

    bundle = bundle.ranks[0]
    details = bundle.manifest.graph_details
    if (bundle.path / plan.PLAN).exists() and plan.has_gpu():
        try:
            plan.check_plan(plan.import_tensorrt(), bundle, slots)
            return "tensorrt"
        except QsampleError as reason:
            warnings.warn(f"running without TensorRT: {reason}", stacklevel=2)
    if "cuda" in details and installs.version("onnxruntime-gpu") and plan.has_gpu():
        return "onnxruntime-cuda"
    if "openvino" in details and "onnxruntime" not in details and installs.version("openvino"):
        return "openvino"
    if any("onnxruntime" in graph.requires for graph in details.values()):
        return on_cpu(bundle)
    # Whichever this is will say what it lacks.
    return next((backend for target, backend in _OF_TARGET.items() if target in details), "onnxruntime")


def on_cpu(bundle: "Bundle") -> str:
    """The native kernels if they can run the bundle, and are faster here than ONNX Runtime's own."""
    graphs = bundle.ranks[0].manifest.graphs
    if kernels.library() is None:
        if "onnxruntime" in graphs:
            warnings.warn(f"running on ONNX Runtime's slower kernels, as {kernels.NOT_BUILT}", stacklevel=3)
        return "onnxruntime"
    return "native" if "native" in graphs and kernels.instruction_set() != kernels.PLAIN else "onnxruntime"


def default_slots(name: str, bundle: "Bundle", usual: int) -> int:
    """`usual`, unless the bundle's batch is static, or it has a plan for fewer that would then go unused."""
    from qsample.backends import plan

    bundle = bundle.ranks[0]
    if bundle.manifest.options.batch_size:
        return bundle.manifest.options.batch_size
    if name in ("auto", "tensorrt") and (bundle.path / plan.PLAN).exists() and plan.has_gpu():
        with suppress(QsampleError):  # whoever loads the plan says what is wrong with it
            return min(usual, plan.max_slots(bundle))
    return usual


def implied_targets(name: str) -> tuple[str, ...]:
    """What to export for this back end if nothing is said. NVIDIA's keep the default, and so its float32."""
    return tuple(target for target in ("npu", "webgpu", "openvino") if _OF_TARGET[target] == name)


def open_backend(name: str, bundle: "Bundle", setup: Setup) -> "Backend":
    return forks.opened_here(_open(name, bundle, setup))


def _open(name: str, bundle: "Bundle", setup: Setup) -> "Backend":
    if bundle.manifest.kind == "attached":
        from qsample.backends.attached import AttachedBackend

        if name not in ("auto", "onnxruntime"):
            raise ParameterError(f"an attached model runs on the onnxruntime back end, not on {name}", field="backend")
        return AttachedBackend(bundle, setup)
    name = resolve(name, bundle, setup.slots)
    if bundle.manifest.ranks and not name.startswith("torch"):  # which runs the source model, whole
        from qsample.backends.split.backend import SplitBackend

        return SplitBackend(name, bundle, setup)
    module, _, cls = _CLASSES[name].partition(".")
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), cls)(bundle, setup)
    except ModuleNotFoundError as error:
        raise QsampleError(f"the {name} back end needs {error.name}, which is not installed") from error


def check_settings(name: str, slots: int, threads: int | None, device: str | None = None) -> None:
    check_choice("backend", name, NAMES)
    check_int("slots", slots, 1, MAX_SLOTS)
    if threads is not None:
        check_int("threads", threads, 1, 1024)
    if device is not None:
        if name != "openvino":
            raise ParameterError(f"device applies only to the openvino back end, and this is {name}", field="device")
        from qsample.backends.openvino import find_device

        find_device(device)

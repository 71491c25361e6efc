"""Back ends: what runs a graph and holds its retained state. Vendor libraries are imported only when chosen."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import chain
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from qsample import kernels
from qsample.backends import forks
from qsample.backends.caching import Caching
from qsample.errors import ParameterError, QsampleError
from qsample.options import NATIVE, PORTABLE
from qsample.params import check_choice, check_int
from qsample.processing import WITHOUT_A_CONTEXT
from qsample.support import SUPPORT

if TYPE_CHECKING:
    import numpy as np

    from qsample.backends.adapters import Adapter
    from qsample.backends.state import Backend
    from qsample.bundle import Bundle

NATIVE_CUDA = "native-cuda"
WITH_PROGRAMS = ("native", NATIVE_CUDA)  # the back ends that run a bundle's program
ON_NVIDIA = (NATIVE_CUDA, "tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt", "torch-cuda")
MAX_SLOTS = 1 << 16
MERGE_INSTEAD = "`qsample export --model ADAPTER` merges an adapter into a bundle of its own."
Arrays = Mapping[str, "np.ndarray"]
Step = Callable[[Arrays], Arrays]
_CLASSES = {
    "native": "native.backend.NativeBackend",
    NATIVE_CUDA: "native_cuda.backend.CudaProgramBackend",
    "onnxruntime": "onnxruntime.cpu.OnnxRuntimeBackend",
    "onnxruntime-cuda": "onnxruntime.gpu.CudaProviderBackend",
    "onnxruntime-tensorrt": "onnxruntime.gpu.TensorRTProviderBackend",
    "openvino": "openvino.backend.OpenVinoBackend",
    "qnn": "qnn.backend.QnnBackend",
    "tensorrt": "tensorrt.backend.TensorRTBackend",
    "torch": "torch.backend.TorchBackend",
    "torch-cuda": "torch.backend.TorchCudaBackend",
    "webgpu": "webgpu.backend.WebGpuBackend",
}
_FASTEST_FIRST = ("tensorrt", "onnxruntime-cuda", NATIVE_CUDA, "openvino", "native", "onnxruntime")  # for `auto`
NAMES = ("auto", *_CLASSES)


class Group(NamedTuple):
    """A shard's place among those of its stage."""

    shard: int
    size: int
    invitation: Any  # how the shards find each other, as the first of them made it
    host: str  # this shard's own address


class Setup(NamedTuple):
    """How a back end is to be opened."""

    slots: int
    threads: int | None = None
    logits: bool = False  # also return the model's logits, if the back end can: for verification
    shares_cores: bool = False  # whether another graph runs on the same cores, so that idle threads must not spin
    low_memory: bool = False  # for the export's check, whose few short steps need little speed
    device: str | None = None  # which of OpenVINO's devices to use
    ray: str | None = None  # the address of the cluster for a split model's ranks
    group: Group | None = None
    cache: Caching = Caching()
    memory_share: float = 0.7  # of the free memory, for a paged cache whose size was not chosen
    adapters: Mapping[str, "Adapter"] = MappingProxyType({})  # by name, for a back end that runs a program


def backend_class(name: str) -> type["Backend"]:
    module, _, cls = _CLASSES[name].rpartition(".")
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), cls)
    except ModuleNotFoundError as error:
        raise QsampleError(f"the {name} back end needs {error.name}, which is not installed") from error


def resolve(name: str, bundle: "Bundle", slots: int = 1) -> str:
    """The back end that `name` stands for. `auto` is the fastest one that says it can run the bundle here."""
    if name != "auto":
        return name
    first = bundle.ranks[0]
    able = (each for each in _FASTEST_FIRST if backend_class(each).can_run(first, slots))
    meant = (SUPPORT[target].backend for target in SUPPORT if target in first.manifest.graphs and target != PORTABLE)
    return next(chain(able, meant), "onnxruntime")  # one that cannot run it will say what it lacks


def runs_program(name: str, bundle: "Bundle", slots: int = 1) -> bool:
    """Whether this back end would run the bundle's program, and so have a paged cache."""
    return bundle.manifest.program is not None and resolve(name, bundle, slots) in WITH_PROGRAMS


def resolve_for_adapters(name: str, bundle: "Bundle", slots: int) -> str:
    """A back end that will run the bundle's program, which `name` must allow."""
    if runs_program(name, bundle, slots):
        return name
    if name == "auto" and bundle.manifest.program is not None and kernels.library() is not None:
        return NATIVE_CUDA if backend_class(NATIVE_CUDA).can_run(bundle, slots) else NATIVE
    if bundle.manifest.program is None:
        reason = f"{bundle.path} has no program for them"
    else:
        reason = kernels.NOT_BUILT if name == "auto" else f"this is {name}"
    raise without_adapters(reason)


def without_adapters(reason: str) -> ParameterError:
    message = f"only the native and native-cuda back ends take adapters, and {reason}. {MERGE_INSTEAD}"
    return ParameterError(message, field="adapters", code="unsupported_parameter")


def as_opened(bundle: "Bundle", cache: Caching, name: str, slots: int) -> "Bundle":
    """The bundle as its requests see it on this back end. Its manifest has their context, cache and processors."""
    is_paged, opened = runs_program(name, bundle, slots), copy(bundle)
    context, cache_type, _ = cache.fitted(bundle.manifest, is_paged)
    program = bundle.manifest.program if is_paged else None
    program = program and replace(program, kv_cache=str(cache_type))
    opened.manifest = manifest = replace(bundle.manifest, max_context=int(context or 0), program=program)
    if is_paged or _samples_natively(name, bundle, slots):
        processing = manifest.processing.with_every_built_in(manifest.max_context if is_paged else WITHOUT_A_CONTEXT)
        signature = processing.added_to(manifest.signature, manifest.vocab_size)
        opened.manifest = replace(manifest, processing=processing, signature=signature)
    return opened


def _samples_natively(name: str, bundle: "Bundle", slots: int) -> bool:
    """Whether this is the sampler alone on qsample's own kernels, which then need none of its graphs."""
    is_made_for_them = bundle.manifest.kind == "sampler" and NATIVE in bundle.manifest.graphs
    return is_made_for_them and resolve(name, bundle, slots) in WITH_PROGRAMS


def on_cpu(bundle: "Bundle") -> str:
    """The faster of the two CPU back ends that need nothing more installed."""
    return "native" if backend_class("native").can_run(bundle.ranks[0], 1) else "onnxruntime"


def default_slots(name: str, bundle: "Bundle", usual: int) -> int:
    """The `usual` number of slots, unless the bundle's batch is static or its plan was built for fewer."""
    from qsample.backends.tensorrt import plan

    bundle = bundle.ranks[0]
    if bundle.manifest.options.batch_size:
        return bundle.manifest.options.batch_size
    if name in ("auto", "tensorrt") and (bundle.path / plan.PLAN).exists() and plan.has_gpu():
        with suppress(QsampleError):  # whoever loads the plan says what is wrong with it
            return min(usual, plan.max_slots(bundle))
    return usual


def implied_targets(name: str) -> tuple[str, ...]:
    """The targets to export for this back end if none is asked for. NVIDIA's keep the default, and its float32."""
    return tuple(target for target in ("npu", "webgpu", "openvino") if SUPPORT[target].backend == name)


def open_backend(name: str, bundle: "Bundle", setup: Setup) -> "Backend":
    return forks.opened_here(_open(name, bundle, setup))


def _open(name: str, bundle: "Bundle", setup: Setup) -> "Backend":
    if bundle.manifest.kind == "attached":
        from qsample.backends.onnxruntime.attached import AttachedBackend

        if name not in ("auto", "onnxruntime"):
            raise ParameterError(f"an attached model runs on the onnxruntime back end, not on {name}", field="backend")
        return AttachedBackend(bundle, setup)
    name = resolve(name, bundle, setup.slots)
    if name == NATIVE_CUDA and bundle.manifest.kind == "sampler":
        from qsample.backends.native_cuda.sampler_backend import CudaSamplerBackend

        return CudaSamplerBackend(bundle, setup)
    if _samples_natively(name, bundle, setup.slots) and not setup.low_memory:  # the export's check is of the graph
        from qsample.backends.native.sampler_backend import NativeSamplerBackend

        return NativeSamplerBackend(bundle, setup)
    if bundle.manifest.ranks and not name.startswith("torch"):  # which runs the source model, whole
        from qsample.backends.split.backend import SplitBackend

        return SplitBackend(name, bundle, setup)
    if name == "native" and runs_program(name, bundle):
        from qsample.backends.native.program import ProgramBackend

        return ProgramBackend(bundle, setup)
    return backend_class(name)(bundle, setup)  # type: ignore[call-arg]


def check_settings(name: str, slots: int, threads: int | None, device: str | None = None) -> None:
    check_choice("backend", name, NAMES)
    check_int("slots", slots, 1, MAX_SLOTS)
    if threads is not None:
        check_int("threads", threads, 1, 1024)
    if device is not None:
        if name != "openvino":
            raise ParameterError(f"device applies only to the openvino back end, and this is {name}", field="device")
        from qsample.backends.openvino.backend import find_device

        find_device(device)

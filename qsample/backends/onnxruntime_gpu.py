"""ONNX Runtime's CUDA and TensorRT providers, on state that stays in GPU memory."""

import importlib
import os
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import onnxruntime as ort

from qsample.backends import Setup, installs
from qsample.backends.capture import Uses
from qsample.backends.cuda import Device
from qsample.backends.device import DeviceBackend, Launch
from qsample.backends.exposed import read_by_scorer
from qsample.backends.host import output_ports
from qsample.backends.onnxruntime import NO_CAPTURE, open_session, run_options
from qsample.backends.plan_profiles import PREFILL, profiles
from qsample.bundle import Bundle, Manifest, Runnable, Runtime
from qsample.bundle.manifest import DENSE, STEP
from qsample.errors import QsampleError, first_line
from qsample.signature import Port

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_NEEDS = {CUDA: "CUDA and cuDNN", TENSORRT: "CUDA, cuDNN and TensorRT"}
_ONNX_TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}
MAX_GRAPHS = 128  # the provider never frees one, so later launches run uncaptured

Providers = list[tuple[str, dict[str, str]]]


class _Replay(NamedTuple):
    binding: ort.IOBinding
    options: ort.RunOptions


class CudaProviderBackend(DeviceBackend[Device]):
    runtime = Runtime("onnxruntime-cuda", ort.__version__, target="cuda")

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest, graphs = bundle.manifest, bundle.best_graphs(self.runtime)
        providers = self.providers(manifest, setup.slots)
        _check_installed([name for name, _ in providers])
        device = Device()
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip installed
        self.captures = manifest.graph_details[graphs[STEP].name].target == "cuda"
        with device.current():
            self.sessions = {STEP: self._open_step(graphs[STEP], setup, providers, read_by_scorer(graphs))}
            if DENSE in graphs:
                self.sessions[DENSE] = _open(graphs[DENSE], setup, providers)
        self._bindings = {purpose: session.io_binding() for purpose, session in self.sessions.items()}
        self._replays: dict[object, _Replay] = {}
        self._uses = Uses(MAX_GRAPHS)
        self._positions = manifest.options.speculative_tokens + 1
        self._uncaptured = run_options(NO_CAPTURE)
        self._apart = setup._replace(logits=False), providers[-1:]

        signature = graphs[STEP].signature
        # Never the penalty state: to capture a step, the provider runs it several times, and each would count.
        aliased = {port.name for port in signature.state if port.alias == "required"}
        outputs = output_ports(manifest, setup)
        super().__init__(device, graphs, outputs, setup.slots, aliased, self._positions)

    def providers(self, manifest: Manifest, slots: int) -> Providers:
        return [(CUDA, {"use_tf32": "0"})]  # TF32 would round float32 products to 10 bits

    def _open_step(
        self, graph: Runnable, setup: Setup, providers: Providers, exposed: list[Port]
    ) -> ort.InferenceSession:
        if self.captures:
            capturing = [(name, given | {"enable_cuda_graph": "1"}) for name, given in providers]
            try:
                return _open(graph, setup, capturing, exposed)
            except QsampleError as reason:
                if "graph capture" not in str(reason):
                    raise
                warnings.warn("running without graph capture: an operator of this model is on the CPU", stacklevel=2)
                self.captures = False
        return _open(graph, setup, providers, exposed)

    def execute(self, launch: Launch) -> None:
        self.device.synchronize()  # the provider works on a stream of its own
        if launch.purpose not in self.sessions:  # few callers score, and it takes memory
            self.sessions[launch.purpose] = _open(self.graphs[launch.purpose], *self._apart)
            self._bindings[launch.purpose] = self.sessions[launch.purpose].io_binding()
        session = self.sessions[launch.purpose]
        try:
            if (replay := self._replay(launch)) is not None:
                session.run_with_iobinding(*replay)
                return
            # Bound anew each time: if a node on the CPU reads an input, binding is when ONNX Runtime copies it.
            binding = _bind(self._bindings[launch.purpose], launch)
            session.run_with_iobinding(binding, self._uncaptured)
            binding.synchronize_outputs()
        except Exception as error:
            raise QsampleError(f"ONNX Runtime failed on the GPU: {first_line(error)}") from error

    def _replay(self, launch: Launch) -> _Replay | None:
        """For a decode step that keeps coming. The provider captures it at its first run with these options."""
        if not self.captures or launch.purpose != STEP or launch.inputs["input_ids"].shape[1] > self._positions:
            return None
        key = (threading.current_thread(), launch.key)  # each thread has its own captures
        if key not in self._replays and len(self._replays) < MAX_GRAPHS and self._uses.count(key):
            binding = _bind(self.sessions[STEP].io_binding(), launch)
            self._replays[key] = _Replay(binding, run_options(len(self._replays) + 1))
        return self._replays.get(key)


class TensorRTProviderBackend(CudaProviderBackend):
    runtime = Runtime("onnxruntime-tensorrt", ort.__version__, target="portable")

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # this provider has no option that keeps float32 whole
        with suppress(ImportError, OSError):  # pip's TensorRT is not on the library path, but importing it loads it
            importlib.import_module("tensorrt")
        super().__init__(bundle, setup)

    def providers(self, manifest: Manifest, slots: int) -> Providers:
        options = {"device_id": "0"}
        # Without a profile that covers every run, the provider builds its engine again for each larger shape.
        ranges = profiles(manifest, slots)[PREFILL]
        if ranges:
            for index, bound in enumerate(("min", "opt", "max")):
                shapes = (f"{name}:{'x'.join(map(str, each[index]))}" for name, each in ranges.items())
                options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
        return [(TENSORRT, options), *super().providers(manifest, slots)]


def _open(graph: Runnable, setup: Setup, providers: Providers, exposed: Sequence[Port] = ()) -> ort.InferenceSession:
    session = open_session(graph, setup, providers, exposed=exposed)
    # A provider whose libraries do not load is dropped with only a line in the log.
    if dropped := [name for name, _ in providers if name not in session.get_providers()]:
        raise QsampleError(
            f"ONNX Runtime {ort.__version__} could not start {dropped[0]}. It needs {_NEEDS[dropped[0]]} on the "
            "library path, in the versions that it was built for."
        )
    return session


def _bind(binding: ort.IOBinding, launch: Launch) -> ort.IOBinding:
    for bind, tensors in ((binding.bind_input, launch.inputs), (binding.bind_output, launch.outputs)):
        for name, tensor in tensors.items():
            bind(name, "cuda", 0, _ONNX_TYPES[tensor.dtype], tensor.shape, tensor.address)
    return binding


def _check_installed(providers: list[str]) -> None:
    if problem := installs.overlap():
        raise QsampleError(problem)
    available = ort.get_available_providers()
    if missing := [name for name in providers if name not in available]:
        raise QsampleError(f"this ONNX Runtime has no {missing[0]}, only {', '.join(available)}. Run {installs.SWAP}.")

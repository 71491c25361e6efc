"""ONNX Runtime's CUDA and TensorRT providers, on state that stays in GPU memory."""

import importlib
import os
import threading
import warnings
from contextlib import suppress

import onnxruntime as ort

from qsample.backends import Setup
from qsample.backends.cuda.driver import Device
from qsample.backends.device.backend import DeviceBackend, Launch
from qsample.backends.device.capture import Uses
from qsample.backends.onnxruntime import installs
from qsample.backends.onnxruntime.cpu import NO_CAPTURE, open_session, run_options
from qsample.backends.tensorrt.plan import has_gpu
from qsample.backends.tensorrt.plan_profiles import PREFILL, profiles
from qsample.bundle import Bundle, Runnable, Runtime
from qsample.bundle.manifest import ENCODER, SCORE, STEP
from qsample.errors import QsampleError, first_line

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_NEEDS = {CUDA: "CUDA and cuDNN", TENSORRT: "CUDA, cuDNN and TensorRT"}
_ONNX_TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}
MAX_GRAPHS = 128  # the provider never frees a captured graph, so launches beyond these run uncaptured

Providers = list[tuple[str, dict[str, str]]]
_Replay = tuple[ort.IOBinding, ort.RunOptions]


class CudaProviderBackend(DeviceBackend[Device]):
    runtime = Runtime("onnxruntime-cuda", ort.__version__, target="cuda")

    @classmethod
    def can_run(cls, bundle: Bundle, slots: int) -> bool:
        return "cuda" in bundle.manifest.graphs and bool(installs.version("onnxruntime-gpu")) and has_gpu()

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        super().__init__(bundle.manifest, bundle.best_graphs(self.runtime), setup)
        _check_installed([name for name, _ in self.providers(STEP)])
        self.device = Device()
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip installed
        self.captures = self.target == "cuda"
        self._replays: dict[object, _Replay] = {}
        self._uses, self._uncaptured = Uses(MAX_GRAPHS), run_options(NO_CAPTURE)
        self.open_graphs()
        # The penalty state is not aliased: the provider runs a step several times to capture it, and each would count.
        state = self.graphs[STEP].signature.state
        self.allocate(setup.slots, {port.name for port in state if port.alias == "required"})

    def providers(self, purpose: str) -> Providers:
        return [(CUDA, {"use_tf32": "0"})]  # TF32 would round float32 products to 10 bits

    def open(self, purpose: str, setup: Setup, extra_outputs: list[str]) -> ort.InferenceSession:
        providers = self.providers(purpose)
        is_captured = self.captures and purpose == STEP
        if is_captured:
            providers = [(name, given | {"enable_cuda_graph": "1"}) for name, given in providers]
        try:
            with self.device.current():
                return _open(self.graphs[purpose], setup, providers, extra_outputs)
        except QsampleError as reason:
            if not (is_captured and "graph capture" in str(reason)):
                raise
            warnings.warn("running without graph capture: an operator of this model is on the CPU", stacklevel=2)
            self.captures = False
            return self.open(purpose, setup, extra_outputs)

    def execute(self, launch: Launch) -> None:
        self.device.synchronize()  # the provider works on a stream of its own
        session = self.sessions[launch.purpose]
        try:
            if (replay := self._replay(launch)) is not None:
                session.run_with_iobinding(*replay)
                return
            # Bind anew each time, because that is when ONNX Runtime copies an input that a node on the CPU reads.
            binding = _bind(session, launch)
            session.run_with_iobinding(binding, self._uncaptured)
            binding.synchronize_outputs()
        except Exception as error:
            raise QsampleError(f"ONNX Runtime failed on the GPU: {first_line(error)}") from error

    def _replay(self, launch: Launch) -> _Replay | None:
        """The binding and options of a decode step that recurs. The provider captures their first run."""
        is_captured = self.captures and launch.purpose == STEP
        if not is_captured or launch.inputs["input_ids"].shape[1] > self.options.decode_length:
            return None
        key = (threading.current_thread(), launch.key)  # each thread has its own captures
        if key not in self._replays and len(self._replays) < MAX_GRAPHS and self._uses.count(key):
            self._replays[key] = _bind(self.sessions[STEP], launch), run_options(len(self._replays) + 1)
        return self._replays.get(key)


class TensorRTProviderBackend(CudaProviderBackend):
    runtime = Runtime("onnxruntime-tensorrt", ort.__version__, target="portable")

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # this provider has no option that keeps float32 whole
        with suppress(ImportError, OSError):  # pip's TensorRT is not on the library path, but importing it loads it
            importlib.import_module("tensorrt")
        self._manifest = bundle.manifest
        super().__init__(bundle, setup)

    def providers(self, purpose: str) -> Providers:
        if purpose in (SCORE, ENCODER):
            return super().providers(purpose)
        options = {"device_id": "0"}
        # Without a profile that covers every run, the provider builds its engine again for each larger shape.
        if ranges := profiles(self._manifest, self._setup.slots, self.graphs[purpose].name)[PREFILL]:
            for index, bound in enumerate(("min", "opt", "max")):
                shapes = (f"{name}:{'x'.join(map(str, each[index]))}" for name, each in ranges.items())
                options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
        return [(TENSORRT, options), *super().providers(purpose)]


def _open(graph: Runnable, setup: Setup, providers: Providers, extra_outputs: list[str]) -> ort.InferenceSession:
    session = open_session(graph, setup, providers, extra_outputs=extra_outputs)
    # A provider whose libraries do not load is dropped with only a line in the log.
    if dropped := [name for name, _ in providers if name not in session.get_providers()]:
        raise QsampleError(
            f"ONNX Runtime {ort.__version__} could not start {dropped[0]}. It needs {_NEEDS[dropped[0]]} on the "
            "library path, in the versions that it was built for."
        )
    return session


def _bind(session: ort.InferenceSession, launch: Launch) -> ort.IOBinding:
    binding = session.io_binding()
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

"""Run a bundle on OpenVINO. Its tensors share the host's arrays, so on the CPU a cache is updated in place."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from qsample.backends import Arrays, Setup
from qsample.backends.host import Execute, HostBackend
from qsample.backends.onnxruntime import installs
from qsample.backends.openvino.paging import page_attention
from qsample.bundle import Bundle, Runtime
from qsample.bundle.manifest import DENSE, SCORE, STEP
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.signature import Port

CPU, NPU = "CPU", "NPU"
ACTIVATION_BLOCK = 32  # how many activations share a scale. It divides every block size of int8 or int4 weights


def import_openvino() -> Any:
    # Importing OpenVINO reports usage, unless its telemetry package seems to be missing.
    hidden = "openvino" not in sys.modules and "openvino_telemetry" not in sys.modules
    if hidden:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise QsampleError(
            f"OpenVINO does not load ({error}). Run `pip install openvino` (the extra `openvino`)."
        ) from error
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino


def find_device(name: str) -> str:
    """Find the device `name`, and return it as OpenVINO spells it. GPU stands for the first of GPU.0 and GPU.1."""
    devices = import_openvino().Core().available_devices
    for device in devices:
        if str(name).upper() in (device, device.partition(".")[0]):
            return device
    message = f"device must be one that OpenVINO finds here ({', '.join(devices)}), got {name!r:.60}"
    raise ParameterError(message, field="device")


def compile_for_cpu(model: Any, threads: int | None = None, rounds_activations: bool = False) -> Any:
    config = {
        "INFERENCE_PRECISION_HINT": "f32",  # by default even the sampler runs in bfloat16, on CPUs that have it
        "KV_CACHE_PRECISION": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": ACTIVATION_BLOCK if rounds_activations else 0,
        "INFERENCE_NUM_THREADS": threads or 0,
    }
    return import_openvino().Core().compile_model(model, CPU, config)


class _Compiled:
    """A compiled graph. All its bindings share one inference request, since each request holds scratch memory."""

    def __init__(self, compiled: Any, state: Sequence[Port]) -> None:
        self.request, self.state = compiled.create_infer_request(), tuple(state)
        self.bound: object = None


class OpenVinoBackend(HostBackend):
    @classmethod
    def can_run(cls, bundle: Bundle, slots: int) -> bool:
        """If the bundle also has a graph for ONNX Runtime, this back end runs only when it is asked for by name."""
        graphs = bundle.manifest.graphs
        return "openvino" in graphs and "onnxruntime" not in graphs and bool(installs.version("openvino"))

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        self.ov, self.device = import_openvino(), find_device(setup.device or CPU)
        self._is_npu = self.device.startswith(NPU)
        runtime = Runtime("openvino", self.ov.__version__, "npu" if self._is_npu else "openvino")
        super().__init__(bundle.manifest, bundle.best_graphs(runtime), setup)
        if self._is_npu and self.target != "npu":
            message = "an NPU computes in float16, where this graph draws wrong tokens: export for --target npu alone"
            raise ParameterError(message, field="device")

        self._is_paged = self.device == CPU and self.target == "openvino"  # other devices lay pages out differently
        try:
            self.open_graphs()
        except QsampleError as error:  # paged attention's inputs change between releases, and some CPUs lack it
            if not self._is_paged:
                raise
            warnings.warn(f"running without paged attention, and so more slowly: {error}", stacklevel=2)
            self._is_paged = False
            self.open_graphs()
        self.allocate(self.sessions[STEP].state, setup)
        self.paged = set(self.layout.ports) - set(self.graphs[STEP].signature.state)

    def open(self, purpose: str, setup: Setup, extra_outputs: list[str]) -> _Compiled:
        graph = self.graphs[purpose]
        signature, paged = graph.signature, self._is_paged and purpose != SCORE
        try:
            model = self.ov.Core().read_model(graph.path)
            model.add_outputs(extra_outputs)
            model, state = page_attention(self.ov, model, signature.state) if paged else (model, signature.state)
            if self.device == CPU or (self._is_npu and purpose == DENSE):  # the dense graph needs float32
                return _Compiled(compile_for_cpu(model, setup.threads, self.target == "openvino"), state)
            config = {} if self._is_npu else {"INFERENCE_PRECISION_HINT": "f32"}
            return _Compiled(self.ov.Core().compile_model(model, self.device, config), state)
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2] or first_line(error)
            raise QsampleError(f"OpenVINO {self.ov.__version__} cannot load {graph.path}: {reason}") from error

    def bind_arrays(self, purpose: str, rows: range, inputs: Arrays, outputs: Arrays) -> Execute:
        graph = self.sessions[purpose]
        request, copied = graph.request, {}
        tensors = {name: self._share(array) for name, array in {**inputs, **outputs}.items()}
        for port in graph.state:
            array = self.rows(port, rows)
            tensors[port.name] = self._share(array.reshape(-1, *array.shape[2:]) if port in self.paged else array)
            if port.output and port.alias == "required":
                tensors[port.output] = self._share(array)
            elif port.output:
                copied[port.output] = array

        def execute(moving: Arrays) -> None:
            if graph.bound is not tensors:
                for name, tensor in tensors.items():
                    request.set_tensor(name, tensor)
                graph.bound = tensors
            for name, array in moving.items():
                request.set_tensor(name, self.ov.Tensor(array))
            request.start_async()  # `infer` would copy every output, caches included
            request.wait()
            for name, array in copied.items():
                array.view(np.uint8)[:] = request.get_tensor(name).data.view(np.uint8)

        return execute

    def _share(self, array: np.ndarray) -> Any:
        if array.dtype.name == "bfloat16":
            return self.ov.Tensor(array.view(np.uint16), self.ov.Shape(array.shape), self.ov.Type.bf16)
        return self.ov.Tensor(array, shared_memory=True)

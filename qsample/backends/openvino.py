"""OpenVINO on the CPU, running `model.onnx`. The caches are its own tensors, which it updates where they lie."""

import sys
from typing import Any

import numpy as np

from qsample.backends import Arrays, Setup, Step
from qsample.backends.host import HostState, empty_outputs, output_ports
from qsample.bundle import Bundle
from qsample.errors import QsampleError, first_line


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


def compile_for_cpu(model: Any, threads: int | None = None) -> Any:
    # Left alone it computes in bfloat16 where the CPU has that, the sampler included.
    config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    return import_openvino().Core().compile_model(model, "CPU", config | {"INFERENCE_NUM_THREADS": threads or 0})


class OpenVinoBackend(HostState):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        self.ov = import_openvino()
        super().__init__(bundle.manifest.signature.state, setup.slots)
        self.outputs, graph = output_ports(bundle.manifest, setup), bundle.graph()
        try:
            model = self.ov.Core().read_model(graph)
            if setup.logits:
                model.add_outputs("logits")
            self.request = compile_for_cpu(model, setup.threads).create_infer_request()
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1] if str(error).strip() else first_line(error)
            raise QsampleError(f"OpenVINO {self.ov.__version__} cannot load {graph}: {reason}") from error
        self._bound: object = None

    def bind(self, rows: range, inputs: Arrays) -> Step:
        outputs = empty_outputs(self.outputs, inputs)
        state = {port: self.rows(port, rows) for port in self.ports}
        tensors = {name: self._share(array) for name, array in {**inputs, **outputs}.items()}
        for port, array in state.items():
            tensors[port.name] = self._share(array)
            if port.alias == "required":
                tensors[str(port.output)] = self._share(array)

        def step(moving: Arrays) -> Arrays:
            if self._bound is not tensors:  # one request serves every binding: each would hold its own scratch memory
                for name, tensor in tensors.items():
                    self.request.set_tensor(name, tensor)
                self._bound = tensors
            for name, array in moving.items():
                self.request.set_tensor(name, self.ov.Tensor(array))
            self.request.start_async()  # `infer` would copy every output, caches included
            self.request.wait()
            for port, array in state.items():
                if port.alias != "required":
                    array.view(np.uint8)[:] = self.request.get_tensor(port.output).data.view(np.uint8)
            return outputs

        return step

    def _share(self, array: np.ndarray) -> Any:
        if array.dtype.name == "bfloat16":
            return self.ov.Tensor(array.view(np.uint16), self.ov.Shape(array.shape), self.ov.Type.bf16)
        return self.ov.Tensor(array, shared_memory=True)

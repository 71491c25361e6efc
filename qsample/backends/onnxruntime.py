"""ONNX Runtime on the CPU. State is bound by address, with input and output on one buffer, so nothing is copied."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qsample.backends import Arrays, Setup, Step
from qsample.backends.host import HostState, empty_outputs, output_ports
from qsample.bundle import Bundle
from qsample.errors import QsampleError, first_line


def session_options(threads: int | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures reach the caller as exceptions
    if threads is None and hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1):
        threads = len(os.sched_getaffinity(0))  # left alone, it would start a thread for cores that it may not use
    options.intra_op_num_threads = threads or 0
    return options


def open_session(graph: Path, setup: Setup, providers: list[Any]) -> Any:
    options, source = session_options(setup.threads), graph.read_bytes() if setup.logits else graph
    if setup.shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if isinstance(source, bytes):
        import onnx

        # Protobuf merges concatenated messages, so this adds one output.
        extra = onnx.GraphProto(output=[onnx.ValueInfoProto(name="logits")])
        source += onnx.ModelProto(graph=extra).SerializeToString()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.parent))
    try:
        return ort.InferenceSession(source, options, providers, enable_fallback=False)
    except Exception as error:
        raise QsampleError(f"ONNX Runtime {ort.__version__} cannot load {graph}: {first_line(error)}") from error


class OnnxRuntimeBackend(HostState):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        super().__init__(bundle.manifest.signature.in_float32().state, setup.slots)
        self.outputs = output_ports(bundle.manifest, setup)
        self.session = open_session(bundle.graph("onnxruntime"), setup, ["CPUExecutionProvider"])

    def bind(self, rows: range, inputs: Arrays) -> Step:
        binding = self.session.io_binding()
        outputs = empty_outputs(self.outputs, inputs)
        state = {port: self.rows(port, rows) for port in self.ports}
        _attach(binding.bind_input, {**inputs, **{port.name: array for port, array in state.items()}})
        _attach(binding.bind_output, {**outputs, **{str(port.output): array for port, array in state.items()}})

        def step(moving: Arrays, _keep_alive: Arrays = inputs) -> Arrays:
            _attach(binding.bind_input, moving)
            self.session.run_with_iobinding(binding)
            return outputs

        return step


def _attach(bind: Any, arrays: Arrays) -> None:
    for name, array in arrays.items():
        assert array.flags.c_contiguous, name
        bind(name, "cpu", 0, np.dtype(array.dtype).type, array.shape, array.ctypes.data)

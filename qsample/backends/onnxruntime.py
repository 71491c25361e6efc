"""ONNX Runtime on the CPU. State is bound by address, with input and output on one buffer, so nothing is copied."""

import os
from typing import Any

import numpy as np
import onnxruntime as ort

from qsample.backends import Arrays, Step
from qsample.backends.host import HostState, empty_outputs
from qsample.bundle import Bundle
from qsample.errors import QsampleError, first_line


def session_options(threads: int | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures reach the caller as exceptions
    if threads is None and hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1):
        threads = len(os.sched_getaffinity(0))  # left alone, it would start a thread for cores that it may not use
    options.intra_op_num_threads = threads or 0
    return options


class OnnxRuntimeBackend(HostState):
    def __init__(self, bundle: Bundle, slots: int, threads: int | None) -> None:
        self.signature = bundle.manifest.signature
        super().__init__(self.signature.state, slots)
        graph = bundle.graph("onnxruntime")
        try:
            self.session = ort.InferenceSession(graph, session_options(threads), ["CPUExecutionProvider"])
        except Exception as error:
            raise QsampleError(f"ONNX Runtime {ort.__version__} cannot load {graph}: {first_line(error)}") from error

    def bind(self, rows: range, inputs: Arrays) -> Step:
        binding = self.session.io_binding()
        outputs = empty_outputs(self.signature.outputs, len(rows), inputs["mask_index"].shape[1])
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

"""Run the step on Qualcomm's NPU and the dense graph on the CPU. The state stays in host memory."""

import warnings
from typing import Any

import numpy as np

from qsample.backends import Arrays, Setup
from qsample.backends.host import Execute, free_memory
from qsample.backends.onnxruntime.cpu import OnnxRuntimeBackend
from qsample.backends.qnn.contexts import compiled_graphs, has_npu, open_on_npu, qnn_runtime
from qsample.bundle import Bundle
from qsample.bundle.manifest import DENSE


class QnnBackend(OnnxRuntimeBackend):
    survives_fork = joins_shards = False

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        self.runtime = qnn_runtime()
        self._compiled = compiled_graphs(bundle)
        super().__init__(bundle, setup)
        if not has_npu():
            warnings.warn("no Qualcomm NPU was found, so its simulator runs the graph, very slowly", stacklevel=2)
        self.layout.check_fits(setup.slots, free_memory(), "host", copies=self.layout.ports)
        # QNN does not promise that an output may share its input's buffer, so new state is written here first.
        self._written = {name: np.empty_like(array) for name, array in self.state.items()}

    def open(self, purpose: str, setup: Setup, extra_outputs: list[str]) -> Any:
        if purpose == DENSE:
            return super().open(purpose, setup, extra_outputs)
        return open_on_npu(self._compiled.get(purpose, self.graphs[purpose].path), setup.threads)

    def bind_arrays(self, purpose: str, rows: range, inputs: Arrays, outputs: Arrays) -> Execute:
        if purpose == DENSE:
            return super().bind_arrays(purpose, rows, inputs, outputs)
        written = {port.output: self._written[port.name] for port in self.layout.ports if port.output}
        execute = super().bind_arrays(purpose, rows, inputs, {**outputs, **written})

        def keeping_state(moving: Arrays) -> None:
            execute(moving)
            for name, array in self._written.items():
                np.copyto(self.state[name], array)

        return keeping_state

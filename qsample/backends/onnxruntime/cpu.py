"""ONNX Runtime on the CPU. State is bound by address, with input and output on one buffer, so nothing is copied."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qsample.backends import Arrays, Setup
from qsample.backends.host import Execute, HostBackend
from qsample.backends.onnxruntime.extra_outputs import with_outputs
from qsample.bundle import Bundle, Runnable, Runtime
from qsample.bundle.manifest import DENSE, STEP
from qsample.errors import QsampleError, first_line

NO_CAPTURE = -1


def session_options(threads: int | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures reach the caller as exceptions
    if threads is None and hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1):
        threads = len(os.sched_getaffinity(0))  # left alone, it would start a thread for cores that it may not use
    options.intra_op_num_threads = threads or 0
    return options


def run_options(graph_id: int) -> Any:
    """Options for a GPU. The first run with each id but NO_CAPTURE is captured, the rest replayed."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def graph_source(path: Path, extra_outputs: Sequence[str], options: Any) -> Path | bytes:
    """The path or the bytes to open, so that the inner tensors in `extra_outputs` are outputs too."""
    if not extra_outputs:
        return path
    _find_weights_beside(path, options)
    return with_outputs(path.read_bytes(), extra_outputs)


def _find_weights_beside(path: Path, options: Any) -> None:
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))


def open_session(
    graph: Runnable,
    setup: Setup,
    providers: list[Any],
    is_half: bool = False,
    operators: Path | None = None,
    extra_outputs: Sequence[str] = (),
    peers: Any = None,
) -> Any:
    """Load a graph. `peers` is the `Gloo` group of the other shards, if the graph is a shard's."""
    options, path = session_options(setup.threads), graph.path
    if setup.shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if setup.low_memory:
        _spare_memory(options, is_half)
    unfolded = {"disabled_optimizers": ["ConstantFolding"]} if setup.low_memory else {}

    def load(source: Path | bytes) -> Any:
        return ort.InferenceSession(source, options, providers, enable_fallback=False, **unfolded)

    try:
        if operators is not None:
            options.register_custom_ops_library(str(operators))
        if peers is None:
            return load(graph_source(path, extra_outputs, options))
        from qsample.backends.onnxruntime.cut_session import CutSession

        _find_weights_beside(path, options)
        return CutSession(path, extra_outputs, options, load, peers)
    except Exception as error:
        raise QsampleError(f"ONNX Runtime {ort.__version__} cannot load {path}: {first_line(error)}") from error


def _spare_memory(options: Any, is_half: bool) -> None:
    """Have weights read from the mapped file as they are needed, and never copied all at once."""
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the file's order
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    if is_half:  # a fused node runs last, so every weight would be widened before the first was freed
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL


class OnnxRuntimeBackend(HostBackend):
    runtime = Runtime("onnxruntime", ort.__version__, target="onnxruntime")
    operators: Path | None = None  # a library of custom operators
    survives_fork = True  # the calling thread does whatever work the others leave
    joins_shards = True

    @classmethod
    def can_run(cls, bundle: Bundle, slots: int) -> bool:
        return any(cls.runtime.name in graph.requires for graph in bundle.manifest.graph_details.values())

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        super().__init__(bundle.manifest, self.choose_graphs(bundle), setup)
        self.allocate(self.graphs[STEP].signature.state, setup)
        self._peers = None
        if setup.group is not None:
            from qsample.backends.onnxruntime.gloo import Gloo

            self._peers = Gloo(setup.group)
        self.open_graphs()

    def choose_graphs(self, bundle: Bundle) -> dict[str, Runnable]:
        return bundle.best_graphs(self.runtime)

    def open(self, purpose: str, setup: Setup, extra_outputs: list[str]) -> Any:
        is_half, providers = self.options.dtype != "float32" and purpose != DENSE, ["CPUExecutionProvider"]
        return open_session(self.graphs[purpose], setup, providers, is_half, self.operators, extra_outputs, self._peers)

    def bind_arrays(self, purpose: str, rows: range, inputs: Arrays, outputs: Arrays) -> Execute:
        """State is updated in place, unless `outputs` has a buffer for it."""
        session = self.sessions[purpose]
        binding = session.io_binding()
        state = {port: self.rows(port, rows) for port in self.graphs[purpose].signature.state}
        _attach(binding.bind_input, {**inputs, **{port.name: array for port, array in state.items()}})
        in_place = {port.output: array for port, array in state.items() if port.output}
        _attach(binding.bind_output, {**in_place, **outputs})

        def execute(moving: Arrays, _keep_alive: object = (inputs, outputs)) -> None:
            for name, array in moving.items():
                binding.bind_cpu_input(name, array)
            session.run_with_iobinding(binding)

        return execute


def _attach(bind: Any, arrays: Arrays) -> None:
    for name, array in arrays.items():
        assert array.flags.c_contiguous, name
        bind(name, "cpu", 0, np.dtype(array.dtype).type, array.shape, array.ctypes.data)

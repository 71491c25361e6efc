"""ONNX Runtime on the CPU. State is bound by address, with input and output on one buffer, so nothing is copied."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from qsample.backends import Arrays, Setup, Step
from qsample.backends.exposed import with_outputs
from qsample.backends.host import HostBackend
from qsample.bundle import Bundle, Runnable, Runtime
from qsample.bundle.manifest import DENSE, ENCODER, SCORE, STEP
from qsample.errors import QsampleError, first_line
from qsample.signature import Port

if TYPE_CHECKING:
    from qsample.backends.gloo import Gloo

NO_CAPTURE = -1


def session_options(threads: int | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures reach the caller as exceptions
    if threads is None and hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1):
        threads = len(os.sched_getaffinity(0))  # left alone, it would start a thread for cores that it may not use
    options.intra_op_num_threads = threads or 0
    return options


def run_options(graph_id: int) -> Any:
    """For a GPU's provider, which captures the first run with each id but NO_CAPTURE, and replays the later ones."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def graph_source(path: Path, exposed: Sequence[str], options: Any) -> Path | bytes:
    """What to open so that these inner tensors are outputs."""
    if not exposed:
        return path
    _find_weights_beside(path, options)
    return with_outputs(path.read_bytes(), exposed)


def _find_weights_beside(path: Path, options: Any) -> None:
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))


def open_session(
    graph: Runnable,
    setup: Setup,
    providers: list[Any],
    is_half: bool = False,
    operators: Path | None = None,
    exposed: Sequence[Port] = (),
    peers: "Gloo | None" = None,
) -> Any:
    """`peers` are the other shards, if the graph is a shard's."""
    options, path, names = session_options(setup.threads), graph.path, [port.name for port in exposed]
    if setup.shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if setup.brief:
        _spare_memory(options, is_half)
    ports = (*graph.signature.inputs, *graph.signature.handover)
    if setup.logits and all(port.name != "logits" for port in ports):
        names.append("logits")
    unfolded = {"disabled_optimizers": ["ConstantFolding"]} if setup.brief else {}

    def load(source: Path | bytes) -> Any:
        return ort.InferenceSession(source, options, providers, enable_fallback=False, **unfolded)

    try:
        if operators is not None:
            options.register_custom_ops_library(str(operators))
        if peers is None:
            return load(graph_source(path, names, options))
        from qsample.backends.cut_session import CutSession

        _find_weights_beside(path, options)
        return CutSession(path, names, options, load, peers)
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
    operators: Path | None = None  # a library of custom ones
    survives_fork = True  # the calling thread does whatever work the others leave

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        super().__init__(bundle, self.runtime, setup)
        self.allocate(self.graphs[STEP].signature.state, setup)
        self._peers = None
        if setup.group is not None:
            from qsample.backends.gloo import Gloo

            self._peers = Gloo(setup.group)
        self._is_half = bundle.manifest.options.dtype != "float32"
        self._apart = setup._replace(logits=False, shares_cores=True)  # for a graph that is no part of a step
        loaded = [purpose for purpose in self.graphs if purpose != SCORE]
        self.sessions = {each: self.open(each, self._apart if each == ENCODER else setup) for each in loaded}
        self.session = self.sessions[STEP]

    def open(self, purpose: str, setup: Setup) -> Any:
        is_half, exposed = self._is_half and purpose != DENSE, self.exposed if purpose == STEP else ()
        graph, providers = self.graphs[purpose], ["CPUExecutionProvider"]
        return open_session(graph, setup, providers, is_half, self.operators, exposed, self._peers)

    def bind_graph(self, purpose: str, rows: range, inputs: Arrays, outputs: Arrays) -> Step:
        """State is updated in place, unless `outputs` has a buffer for it."""
        if purpose not in self.sessions:  # few callers score, and it takes memory
            self.sessions[purpose] = self.open(purpose, self._apart)
        session = self.sessions[purpose]
        binding = session.io_binding()
        state = {port: self.rows(port, rows) for port in self.graphs[purpose].signature.state}
        _attach(binding.bind_input, {**inputs, **{port.name: array for port, array in state.items()}})
        in_place = {port.output: array for port, array in state.items() if port.output}
        _attach(binding.bind_output, {**in_place, **outputs})

        def step(moving: Arrays, _keep_alive: Arrays = inputs) -> Arrays:
            for name, array in moving.items():
                binding.bind_cpu_input(name, array)
            session.run_with_iobinding(binding)
            return outputs

        return step


def _attach(bind: Any, arrays: Arrays) -> None:
    for name, array in arrays.items():
        assert array.flags.c_contiguous, name
        bind(name, "cpu", 0, np.dtype(array.dtype).type, array.shape, array.ctypes.data)

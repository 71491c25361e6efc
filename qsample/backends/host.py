"""Retained state in host memory, for the back ends that run on the CPU."""

import math
import mmap
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy "bfloat16")
import numpy as np
import psutil

from qsample.backends import Arrays, Setup, Step
from qsample.backends.exposed import read_by_scorer
from qsample.backends.pending import pending_rows, read_by, take_rows
from qsample.backends.state import ArrayBackend
from qsample.bundle import Bundle, Manifest, Runtime
from qsample.bundle.layout import Layout, row_bytes, row_shape
from qsample.bundle.manifest import DECODE, DENSE, ENCODER, SCORE, STEP
from qsample.errors import QsampleError
from qsample.signature import FEATURES, POSITIONS, SEQUENCE, STEP_STATUS, TARGET_IDS, Port

SIZING = ("input_ids", "mask_index")  # the inputs that give a run its shape, whether or not its graph reads them
BELOW_ONE = 1 - 2**-11  # the nearest that float16 comes


def free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see; "max" if there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, max(0, limit - psutil.Process().memory_info().rss))
    if hasattr(psutil, "RLIMIT_AS"):  # as `ulimit` sets them. They count memory that is reserved, and never touched
        process = psutil.Process()
        held = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, max(0, limit - used))
    return free


def output_ports(manifest: Manifest, setup: Setup) -> tuple[Port, ...]:
    """What a step returns to the host."""
    outputs = manifest.signature.outputs
    return (*outputs, Port("logits", "float32", (*outputs[0].shape, manifest.vocab_size))) if setup.logits else outputs


def shape_in_run(port: Port, inputs: Arrays) -> tuple[int, ...]:
    rows, width = inputs["input_ids"].shape
    sizes: dict[int | str, int] = {SEQUENCE: width, POSITIONS: inputs["mask_index"].shape[1]}
    return (rows, *(sizes.get(size) or int(size) for size in port.shape[1:]))


def empty_outputs(ports: Sequence[Port], inputs: Arrays) -> dict[str, np.ndarray]:
    """For a run with these `inputs`."""
    return {port.name: np.zeros(shape_in_run(port, inputs), port.dtype) for port in ports}


class HostBackend(ArrayBackend):
    def __init__(self, bundle: Bundle, runtime: Runtime, setup: Setup) -> None:
        self.graphs = bundle.best_graphs(runtime)
        self.outputs, self.has_decode_graph = output_ports(bundle.manifest, setup), DECODE in self.graphs
        self.target = bundle.manifest.graph_details[self.graphs[STEP].name].target
        self._prefill_length = bundle.manifest.options.prefill_length
        self.exposed, self.can_score = read_by_scorer(self.graphs), SCORE in self.graphs
        self._widest = [replace(port, shape=(1, bundle.manifest.max_chunk, port.shape[2])) for port in self.exposed]

    def allocate(self, state: Sequence[Port], setup: Setup) -> None:
        self.layout = Layout(tuple(state))
        if not setup.brief:  # a few steps touch next to nothing of a long cache
            self.layout.check_fits(setup.slots, free_memory(), "host", copies=self._widest)
        self.state = {port.name: _untouched(port, setup.slots) for port in state}
        self._exposed_memory = {port.name: _untouched(port, setup.slots) for port in self._widest}  # for all bindings

    @abstractmethod
    def bind_graph(self, purpose: str, rows: range, inputs: Arrays, outputs: Arrays) -> Step:
        """As `bind`, for one graph, which writes to `outputs`."""

    def bind(self, rows: range, inputs: Arrays) -> Step:
        is_decoding = self.has_decode_graph and inputs["input_ids"].shape[1] != self._prefill_length
        purpose = DECODE if is_decoding else STEP
        own = self.graphs[purpose].signature  # a decode graph's hidden states are narrower than the manifest's
        written = empty_outputs([*self.outputs, *own.outputs, *own.handover], inputs)
        for port in self.exposed if purpose == STEP else ():
            shape = shape_in_run(port, inputs)
            written[port.name] = self._exposed_memory[port.name].reshape(-1)[: math.prod(shape)].reshape(shape)
        step = self._bind_sampling(purpose, rows, read_by(own, inputs), written)
        if TARGET_IDS not in inputs:
            return step

        signature = self.graphs[SCORE].signature
        score = self.bind_graph(
            SCORE, rows, read_by(signature, {**inputs, **written}), empty_outputs(signature.outputs, inputs)
        )
        return lambda moving: {**step(moving), **score({})}

    def encode(self, slot: int, features: np.ndarray) -> None:
        rows = range(slot, slot + 1)
        outputs = {port.name: self.rows(port, rows) for port in self.graphs[ENCODER].signature.outputs}
        self.bind_graph(ENCODER, rows, {FEATURES: features[None]}, outputs)({})

    def _bind_sampling(self, purpose: str, rows: range, inputs: Arrays, written: Arrays) -> Step:
        """The step, and then its dense graph if a row needs it."""
        is_rounded = self.target == "npu" and "top_p" in inputs
        step = (self._bind_for_float16 if is_rounded else self.bind_graph)(purpose, rows, inputs, written)
        if DENSE not in self.graphs:
            return step

        signature, outputs = self.graphs[DENSE].signature, {port.name: written[port.name] for port in self.outputs}
        given = read_by(signature, {**inputs, **written, STEP_STATUS: written["status"]})
        dense = self.bind_graph(DENSE, rows, given, empty_outputs(signature.outputs, inputs))

        def both(moving: Arrays) -> Arrays:
            step(moving)
            pending = pending_rows(outputs)
            if len(pending):
                take_rows(outputs, dense(read_by(signature, moving)), pending)
            return outputs

        return both

    def _bind_for_float16(self, purpose: str, rows: range, inputs: Arrays, written: Arrays) -> Step:
        """An NPU would round a `top_p` of 0.9999 to 1, which is off, and then draw with the wrong path's noise.

        The step's margins allow for the value that it gets instead, and the dense graph has the true one.
        """
        given, top_p = inputs["top_p"], inputs["top_p"].copy()
        step = self.bind_graph(purpose, rows, {**inputs, "top_p": top_p}, written)

        def with_top_p_kept_on(moving: Arrays) -> Arrays:
            top_p[...] = np.where(given < 1, np.minimum(given, BELOW_ONE), given)
            return step(moving)

        return with_top_p_kept_on


def _untouched(port: Port, slots: int) -> np.ndarray:
    """Zeros that take memory only where written. numpy's own would ask for huge pages, and commit the whole cache."""
    try:
        memory = mmap.mmap(-1, slots * row_bytes(port), access=mmap.ACCESS_COPY)
    except OSError as error:  # such as where the kernel promises no more than it has
        message = f"cannot reserve memory for {slots} slots: {error.strerror}. Use fewer, or a smaller --max-context."
        raise QsampleError(message, field="slots") from error
    return np.frombuffer(memory, port.dtype).reshape(slots, *row_shape(port))

"""Retained state in host memory, for the back ends that run on the CPU."""

import math
import mmap
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy "bfloat16")
import numpy as np
import psutil

from qsample.backends import Arrays, Setup, Step
from qsample.backends.runner import GraphBackend, GraphRun, empty_arrays, shape_in_run
from qsample.backends.state import ArrayBackend
from qsample.bundle import Manifest, Runnable
from qsample.bundle.layout import Layout, row_bytes, row_shape
from qsample.bundle.manifest import DENSE, ENCODER
from qsample.errors import QsampleError
from qsample.signature import FEATURES, Port

Execute = Callable[[Arrays], None]
BELOW_ONE = 1 - 2**-11  # the largest float16 below 1


def free_memory() -> int:
    """The bytes of host memory that this process may still take."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see; "max" if there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, max(0, limit - psutil.Process().memory_info().rss))
    return min(free, free_addresses())


def free_addresses() -> int:
    """What is left under the limits that `ulimit` sets. They also count memory that is reserved, and never touched."""
    free = sys.maxsize
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        held = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, held.vms), (psutil.RLIMIT_DATA, held.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, max(0, limit - used))
    return free


class HostBackend(GraphBackend, ArrayBackend):
    def __init__(self, manifest: Manifest, graphs: Mapping[str, Runnable], setup: Setup) -> None:
        super().__init__(manifest, graphs, setup)
        self._widest = [replace(port, shape=(1, manifest.max_chunk, port.shape[2])) for port in self.exposed]

    def allocate(self, state: Sequence[Port], setup: Setup) -> None:
        self.layout = Layout(tuple(state))
        if not setup.low_memory:  # a few steps touch next to nothing of a long cache
            self.layout.check_fits(setup.slots, free_memory(), "host", copies=self._widest)
        self.state = {port.name: untouched(port, setup.slots) for port in state}
        self._exposed_memory = {port.name: untouched(port, setup.slots) for port in self._widest}  # for all bindings

    @abstractmethod
    def bind_arrays(self, purpose: str, rows: range, inputs: Arrays, outputs: Arrays) -> Execute:
        """Prepare to run one graph on these arrays, and on the inputs that move, which each call is given."""

    def bind_graph(self, run: GraphRun) -> Step:
        known = {**run.inputs, **run.buffers}
        given = {
            port.name: known[port.name] for port in self.graphs[run.purpose].signature.inputs if port.name in known
        }
        returned = empty_arrays(run.returned, run.inputs)
        written = returned | {port.name: self._kept_array(port, run.inputs) for port in run.kept}
        run.buffers.update(written)
        is_rounded = self.target == "npu" and run.purpose != DENSE and "top_p" in given
        execute = (self._bind_for_float16 if is_rounded else self.bind_arrays)(run.purpose, run.rows, given, written)

        def step(moving: Arrays) -> Arrays:
            execute(moving)
            return returned

        return step

    def _kept_array(self, port: Port, inputs: Arrays) -> np.ndarray:
        shape, memory = shape_in_run(port, inputs), self._exposed_memory.get(port.name)
        return np.zeros(shape, port.dtype) if memory is None else memory.reshape(-1)[: math.prod(shape)].reshape(shape)

    def encode(self, slot: int, features: np.ndarray) -> None:
        rows = range(slot, slot + 1)
        outputs = {port.name: self.rows(port, rows) for port in self.graphs[ENCODER].signature.outputs}
        self.bind_arrays(ENCODER, rows, {FEATURES: features[None]}, outputs)({})

    def _bind_for_float16(self, purpose: str, rows: range, inputs: Arrays, written: Arrays) -> Execute:
        """An NPU would round a `top_p` of 0.9999 to 1, which is off, and then draw with the wrong path's noise.

        The step's margins allow for the value that it gets instead, and the dense graph has the true one.
        """
        given, top_p = inputs["top_p"], inputs["top_p"].copy()
        execute = self.bind_arrays(purpose, rows, {**inputs, "top_p": top_p}, written)

        def with_top_p_kept_on(moving: Arrays) -> None:
            top_p[...] = np.where(given < 1, np.minimum(given, BELOW_ONE), given)
            execute(moving)

        return with_top_p_kept_on


def untouched(port: Port, slots: int) -> np.ndarray:
    memory = untouched_bytes(slots * row_bytes(port), f"{slots} slots", "slots")
    return np.frombuffer(memory, port.dtype).reshape(slots, *row_shape(port))


def untouched_bytes(count: int, purpose: str, option: str) -> mmap.mmap:
    """Zeros that take memory only where written. numpy's own would ask for huge pages, and commit the whole cache."""
    try:
        return mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    except OSError as error:  # such as where the kernel promises no more than it has
        advice = f"Lower --{option.replace('_', '-')}, or --max-context."
        raise QsampleError(f"cannot reserve memory for {purpose}: {error.strerror}. {advice}", field=option) from error

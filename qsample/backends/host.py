"""Retained state in host memory, for the back ends that run on the CPU."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy "bfloat16")
import numpy as np
import psutil

from qsample.backends import Arrays, Setup
from qsample.bundle import Manifest
from qsample.errors import QsampleError
from qsample.signature import HISTORY, POSITIONS, SEQUENCE, Port

SCRATCH_ROWS = 3  # float32 copies of a row of logits that a step holds at once


def row_bytes(port: Port) -> int:
    return math.prod(int(size) for size in port.shape[1:]) * np.dtype(port.dtype).itemsize


def check_fits(state: Sequence[Port], slots: int, free: int, where: str) -> None:
    vocab = int(state[0].shape[1])
    per_slot = sum(map(row_bytes, state)) + SCRATCH_ROWS * 4 * vocab
    if slots * per_slot > free:
        raise QsampleError(
            f"{slots} slots need {slots * per_slot / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of {where} memory is "
            f"free: {free // per_slot} slots would fit. Use fewer, or export with a smaller --max-context."
        )


def free_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, which psutil does not see; "max" if there is none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, max(0, limit - psutil.Process().memory_info().rss))
    return free


def output_ports(manifest: Manifest, setup: Setup) -> tuple[Port, ...]:
    """What a step returns to the host."""
    outputs = manifest.signature.outputs
    return (*outputs, Port("logits", "float32", (*outputs[0].shape, manifest.vocab_size))) if setup.logits else outputs


def empty_outputs(ports: Sequence[Port], inputs: Arrays) -> dict[str, np.ndarray]:
    """For a run with these `inputs`."""
    rows, width = inputs["input_ids"].shape
    sizes: dict[int | str, int] = {SEQUENCE: width, POSITIONS: inputs["mask_index"].shape[1]}

    def shape(port: Port) -> list[int]:
        return [rows, *(sizes.get(size) or int(size) for size in port.shape[1:])]

    return {port.name: np.zeros(shape(port), port.dtype) for port in ports}


class HostState:
    """One array for each state tensor, with a row for each slot."""

    def __init__(self, ports: Sequence[Port], slots: int) -> None:
        check_fits(ports, slots, free_memory(), "host")
        self.ports = ports
        self.state = {port.name: _untouched(port, slots) for port in ports}

    def rows(self, port: Port, rows: range) -> np.ndarray:
        return self.state[port.name][rows.start : rows.stop]

    def copy(self, source: int, target: int, length: int) -> None:
        for array in self.state.values():
            live = (slice(None), slice(length)) if array.ndim == 4 else ()
            array[(target, *live)] = array[(source, *live)]

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        for name, row in zip(HISTORY, history, strict=True):
            self.state[name][slot] = row

    def clear(self, slot: int) -> None:
        for array in self.state.values():
            array[slot] = 0


def _untouched(port: Port, slots: int) -> np.ndarray:
    """Zeros that take memory only where written. numpy's own would ask for huge pages, and commit the whole cache."""
    memory = mmap.mmap(-1, slots * row_bytes(port), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, port.dtype).reshape(slots, *(int(size) for size in port.shape[1:]))

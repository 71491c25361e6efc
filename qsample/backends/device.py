"""Retained state in GPU memory, and the transfers around a run: what the TensorRT and ONNX Runtime back ends share.

A state tensor is either *aliased*, with input and output on one address, or written to a spare buffer whose rows are
then copied back. The two buffers cannot be swapped, because a run covers only some of the slots.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qsample.backends import Arrays, Step
from qsample.backends.cuda import Device
from qsample.backends.host import check_fits, empty_outputs, row_bytes
from qsample.signature import BATCH, HISTORY, Port, Signature

ALIGNMENT = 256  # TensorRT requires it of every tensor's address


class Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, eq=False)
class Launch:
    """Where one run's tensors are. The same `key` means the same shapes and addresses."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    key: tuple[object, ...]


class _Transfers(NamedTuple):
    """What surrounds a launch. Inputs are packed into one upload, and outputs into one download."""

    launch: Launch
    views: Arrays  # of pinned memory, by input or output
    upload: tuple[int, np.ndarray]
    download: tuple[np.ndarray, int]
    before: list[tuple[int, int, int]]  # copies on the device: target, source, size
    after: list[tuple[int, int, int]]


class DeviceBackend(ABC):
    def __init__(
        self, device: Device, signature: Signature, outputs: Sequence[Port], slots: int, aliased: Container[str]
    ) -> None:
        self.device, self.ports, self.outputs = device, signature.state, outputs
        self._per_row = {port.name for port in signature.inputs if port.shape[0] == BATCH}
        shared = [port for port in self.ports if port.name in aliased]
        others = [port for port in self.ports if port.name not in aliased]
        # Rows that start off the boundary are staged in an aligned buffer. To keep that small for the caches, a run is
        # cut at the first slot where they are all aligned: a multiple of `_period`.
        self._period = max(map(_period, shared), default=1)
        staged = {port: min(self._period, slots) - 1 for port in shared if _period(port) > 1}
        unaligned = [port for port in others if _period(port) > 1]
        with device.current():
            free = device.free_memory() - sum(rows * row_bytes(port) for port, rows in staged.items())
            check_fits([*self.ports, *others, *unaligned], slots, max(0, free), "GPU")
            staged |= dict.fromkeys(unaligned, slots - 1)
            self._home = {port: device.allocate(slots * row_bytes(port)) for port in self.ports}
            self._spare = {port: device.allocate(slots * row_bytes(port)) for port in others}
            self._stage = {port: device.allocate(rows * row_bytes(port)) for port, rows in staged.items() if rows}
            self._history = {p: device.allocate_pinned(row_bytes(p)) for p in self.ports if p.name in HISTORY}
        self._pinned, self._mirror = np.empty(0, np.uint8), 0

    @abstractmethod
    def execute(self, launch: Launch) -> None:
        """Run the graph after the work that is on the device's stream, and before any that is put there later."""

    def bind(self, rows: range, inputs: Arrays) -> Step:
        cut = rows.start + -rows.start % self._period
        if not rows.start < cut < rows.stop:
            return self._bind(rows, inputs)

        def part(arrays: Arrays, span: slice) -> Arrays:
            return {name: array[span] if name in self._per_row else array for name, array in arrays.items()}

        spans = slice(cut - rows.start), slice(cut - rows.start, None)
        steps = [self._bind(rows[span], part(inputs, span)) for span in spans]

        def step(moving: Arrays) -> Arrays:
            head, tail = (run(part(moving, span)) for run, span in zip(steps, spans, strict=True))
            return {name: np.concatenate([head[name], tail[name]]) for name in head}

        return step

    def copy(self, source: int, target: int, length: int) -> None:
        with self.device.current():
            for port in self.ports:
                size = row_bytes(port)
                if len(port.shape) == 4:  # one copy, up to the last head's last live entry, beats one for each head
                    heads, capacity = int(port.shape[1]), int(port.shape[2])
                    size -= (capacity - length) * size // (heads * capacity)
                if size and source != target:
                    self.device.copy(self._row(port, target), self._row(port, source), size)

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        with self.device.current():
            for (port, pinned), row in zip(self._history.items(), history, strict=True):
                pinned[:] = row.view(np.uint8)
                self.device.upload(self._row(port, slot), pinned)
            self.device.synchronize()  # the next call writes the same pinned memory

    def clear(self, slot: int) -> None:
        with self.device.current():
            for port in self.ports:
                self.device.zero(self._row(port, slot), row_bytes(port))

    def _row(self, port: Port, slot: int) -> int:
        return self._home[port] + slot * row_bytes(port)

    def _bind(self, rows: range, inputs: Arrays) -> Step:
        prepared: dict[tuple[object, ...], _Transfers] = {}

        def step(moving: Arrays) -> Arrays:
            arrays, key = {**inputs, **moving}, tuple((name, array.shape) for name, array in moving.items())
            with self.device.current():
                if key not in prepared:
                    prepared[key] = self._prepare(rows, arrays)
                return self._run(prepared[key], arrays)

        return step

    def _run(self, transfers: _Transfers, arrays: Arrays) -> Arrays:
        for name, array in arrays.items():
            transfers.views[name][...] = array
        self.device.upload(*transfers.upload)
        for copy in transfers.before:
            self.device.copy(*copy)
        self.execute(transfers.launch)
        for copy in transfers.after:
            self.device.copy(*copy)
        self.device.download(*transfers.download)
        self.device.synchronize()
        return {port.name: transfers.views[port.name].copy() for port in self.outputs}

    def _prepare(self, rows: range, arrays: Arrays) -> _Transfers:
        results = empty_outputs(self.outputs, arrays)
        middle = _packed_size(arrays.values())
        end = middle + _packed_size(results.values())
        if end > self._pinned.size:  # every binding shares this pair; earlier ones keep the smaller pair that they have
            self._pinned, self._mirror = self.device.allocate_pinned(2 * end), self.device.allocate(2 * end)
        inputs: dict[str, Tensor] = {}
        outputs: dict[str, Tensor] = {}
        views, offset = {}, 0
        for tensors, group in ((inputs, arrays), (outputs, results)):
            for name, array in group.items():
                views[name] = self._pinned[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
                tensors[name] = Tensor(self._mirror + offset, array.shape, array.dtype.name)
                offset += _packed_size([array])
        key = (rows, *inputs.items())
        before, after = [], []
        for port in self.ports:
            home, size = self._row(port, rows.start), len(rows) * row_bytes(port)
            source = self._stage[port] if home % ALIGNMENT else home
            target = self._spare.get(port, source)
            if source != home:
                before.append((source, home, size))
            if target != home:
                after.append((home, target, size))
            shape = (len(rows), *map(int, port.shape[1:]))
            inputs[port.name] = Tensor(source, shape, port.dtype)
            outputs[str(port.output)] = Tensor(target, shape, port.dtype)
        upload, download = (self._mirror, self._pinned[:middle]), (self._pinned[middle:end], self._mirror + middle)
        return _Transfers(Launch(inputs, outputs, key), views, upload, download, before, after)


def _period(port: Port) -> int:
    """Every how many rows one starts on the boundary: a power of two."""
    if port.shape[0] != BATCH:  # a static batch always runs whole
        return 1
    return ALIGNMENT // math.gcd(ALIGNMENT, row_bytes(port))


def _packed_size(arrays: Iterable[np.ndarray]) -> int:
    return sum(array.nbytes + -array.nbytes % ALIGNMENT for array in arrays)

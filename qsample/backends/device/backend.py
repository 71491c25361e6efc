"""Retained state in GPU memory, and the transfers around a run: what the CUDA and WebGPU back ends share.

A state tensor is either *aliased*, with input and output on one address, or written to a spare buffer whose rows are
then copied back. The two buffers cannot be swapped, because a run covers only some of the slots.

Rows that start where the device cannot bind a tensor are *staged*: copied to a buffer of their own for the run. To
keep that buffer small for the caches, such a run is cut into pieces.
"""

import math
from abc import abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

from qsample.backends import Arrays, Step
from qsample.backends.device.memory import ALIGNMENT, Memory, Mirror, Mirrored, Tensor
from qsample.backends.runner import SIZING, GraphBackend, GraphRun, empty_arrays, shape_in_run
from qsample.bundle.layout import Layout, row_bytes, row_shape
from qsample.bundle.manifest import ENCODER, STEP
from qsample.signature import BATCH, FEATURES, TARGET_IDS, Port, Role

MAX_STAGED = 4  # the most cache rows that are staged at once, on a device that binds only from slot 0

DeviceType = TypeVar("DeviceType", bound=Memory)
_Copy = tuple[int, int, int]  # a copy on the device: target address, source address, size


@dataclass(frozen=True, eq=False)
class Launch:
    """One run of a graph, and where its tensors are. For one graph, equal keys mean equal shapes and addresses."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    key: tuple[object, ...]
    purpose: str  # which graph to run


class DeviceBackend(GraphBackend, Generic[DeviceType]):
    device: DeviceType

    def allocate(self, slots: int, aliased: Container[str]) -> None:
        """Make room for the state. The graph updates the tensors named in `aliased` where they lie."""
        device, signature = self.device, self.graphs[STEP].signature
        self.layout = Layout(signature.state)
        self._per_row = {port.name for port in signature.inputs if port.shape[0] == BATCH} | {TARGET_IDS, *SIZING}
        self._inputs, self._results = ({purpose: Mirror(device) for purpose in self.graphs} for _ in range(2))

        fixed = [port for port in self.layout.ports if port.role == Role.FIXED]
        shared = [port for port in self.layout.ports if port.name in aliased or port in fixed]
        others = [port for port in self.layout.ports if port not in shared]
        self._periods = {port: _period(port, device, slots) for port in self.layout.ports}
        self._period = max((self._periods[port] for port in shared), default=1)
        self._most_staged = min(self._period, slots) - 1
        if not device.has_offsets:
            self._most_staged = min(self._most_staged, MAX_STAGED)
        staged = {port: self._most_staged for port in shared if self._periods[port] > 1}
        unaligned = [port for port in others if self._periods[port] > 1]
        with device.current():
            free = device.free_memory() - sum(rows * row_bytes(port) for port, rows in staged.items())
            self.layout.check_fits(slots, max(0, free), "GPU", copies=[*others, *unaligned])
            staged |= dict.fromkeys(unaligned, slots - 1)
            self._home = {port: device.allocate(slots * row_bytes(port)) for port in self.layout.ports}
            self._spare = {port: device.allocate(slots * row_bytes(port)) for port in others}
            self._encoded = {p.name: Tensor(device.allocate(row_bytes(p)), (1, *row_shape(p)), p.dtype) for p in fixed}
            self._stage = {port: device.allocate(rows * row_bytes(port)) for port, rows in staged.items() if rows}
            size = slots * self.options.decode_length * self.layout.logits_bytes
            self._kept = {port.name: (device.allocate(size), size) for port in signature.handover}  # address, size
            self._history = {port: device.allocate_pinned(row_bytes(port)) for port in self.layout.history}

    @abstractmethod
    def execute(self, launch: Launch) -> None:
        """Run the graph after the work that is on the device's stream, and before any that is put there later."""

    def most_rows(self, rows: range, inputs: Arrays) -> int:
        """How many of `rows` one launch can take."""
        return len(rows)

    def bind(self, rows: range, inputs: Arrays) -> Step:
        spans = self._pieces(rows, self.most_rows(rows, inputs))
        if len(spans) == 1:
            return super().bind(rows, inputs)

        def part(arrays: Arrays, span: slice) -> Arrays:
            return {name: array[span] if name in self._per_row else array for name, array in arrays.items()}

        steps = [GraphBackend.bind(self, rows[span], part(inputs, span)) for span in spans]

        def step(moving: Arrays) -> Arrays:
            pieces = [run(part(moving, span)) for run, span in zip(steps, spans, strict=True)]
            return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

        return step

    def encode(self, slot: int, features: np.ndarray) -> None:
        """Run the encoder into buffers of its own, since the device may be unable to bind the slot's row."""
        ports = [port for port in self.layout.ports if port.role == Role.FIXED]
        with self.device.current():
            given = self._inputs[ENCODER].place({FEATURES: features[None]})
            self._upload(given, {FEATURES: features[None]})
            self.execute(Launch(given.tensors, self._encoded, tuple(given.tensors.items()), ENCODER))
            for port in ports:
                self.device.copy(self._row(port, slot), self._encoded[port.name].address, row_bytes(port))
            self.device.synchronize()  # the next call writes the same pinned memory

    def copy(self, source: int, target: int, length: int) -> None:
        with self.device.current():
            for span in self.layout.live(length) if source != target else ():
                self.device.copy(self._row(span.port, target), self._row(span.port, source), span.extent)

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        with self.device.current():
            for port, row in zip(self.layout.history, history, strict=True):
                self._history[port][: row.nbytes] = row.view(np.uint8)
                self.device.upload(self._row(port, slot), self._history[port])
            self.device.synchronize()  # the next call writes the same pinned memory

    def clear(self, slot: int) -> None:
        with self.device.current():
            for port in self.layout.ports:
                self.device.zero(self._row(port, slot), row_bytes(port))

    def _row(self, port: Port, slot: int) -> int:
        return self._home[port] + slot * row_bytes(port)

    def _pieces(self, rows: range, most: int) -> list[slice]:
        """Cut `rows` into launches: a few staged rows at a time, then all from the first that is aligned."""
        staged = min(-rows.start % self._period, len(rows))
        cuts = {*range(0, staged, max(1, min(self._most_staged, most))), *range(staged, len(rows), most), len(rows)}
        return [slice(start, stop) for start, stop in pairwise(sorted(cuts))]

    def bind_graph(self, run: GraphRun) -> Step:
        signature = self.graphs[run.purpose].signature
        fed = [port for port in signature.inputs if port.name not in run.buffers]
        fixed = {port.name: run.inputs[port.name] for port in fed if port.name in run.inputs}
        moves = [port for port in fed if port.name not in fixed]
        with self.device.current():
            given = self._inputs[run.purpose].place(fixed | empty_arrays(moves, run.inputs))
            results = self._results[run.purpose].place(empty_arrays(run.returned, run.inputs))
            outputs = results.tensors | {port.name: self._kept_tensor(port, run.inputs) for port in run.kept}
        inputs = {port.name: (run.buffers | given.tensors)[port.name] for port in signature.inputs}
        run.buffers.update(given.tensors | outputs)
        launch = Launch(inputs, outputs, (run.rows, *inputs.items(), *outputs.items()), run.purpose)
        before, after = self._add_state(launch, run.rows)

        def step(moving: Arrays) -> Arrays:
            with self.device.current():
                self._upload(given, {**fixed, **moving})
                for copy in before:
                    self.device.copy(*copy)
                self.execute(launch)
                for copy in after:
                    self.device.copy(*copy)
                for host, address in results.blocks:
                    self.device.download(host, address)
                self.device.synchronize()
            return {name: view.copy() for name, view in results.views.items()}

        return step

    def _upload(self, places: Mirrored, arrays: Arrays) -> None:
        for name, view in places.views.items():
            view[...] = arrays[name]
        for host, address in places.blocks:
            self.device.upload(address, host)

    def _kept_tensor(self, port: Port, inputs: Arrays) -> Tensor:
        """A place for an output that stays on the device. Earlier bindings keep the smaller buffer that they have."""
        shape = shape_in_run(port, inputs)
        size = math.prod(shape) * np.dtype(port.dtype).itemsize
        if size > self._kept.get(port.name, (0, 0))[1]:
            self._kept[port.name] = self.device.allocate(2 * size), 2 * size
        return Tensor(self._kept[port.name][0], shape, port.dtype)

    def _add_state(self, launch: Launch, rows: range) -> tuple[list[_Copy], list[_Copy]]:
        """Add these `rows` of the graph's state to `launch`. Returns the copies to make before it, and after it."""
        before, after, by_name = [], [], {port.name: port for port in self.layout.ports}
        for port in self.graphs[launch.purpose].signature.state:
            kept = by_name[port.name]
            home, size = self._row(kept, rows.start), len(rows) * row_bytes(port)
            source = self._stage[kept] if rows.start % self._periods[kept] else home
            shape = (len(rows), *row_shape(port))
            launch.inputs[port.name] = Tensor(source, shape, port.dtype)
            if source != home:
                before.append((source, home, size))
            if port.output:
                target = self._spare.get(kept, source)
                launch.outputs[port.output] = Tensor(target, shape, port.dtype)
                if target != home:
                    after.append((home, target, size))
        return before, after


def _period(port: Port, device: Memory, slots: int) -> int:
    """The distance between the rows of `port` at which the device can bind it, counting from row 0."""
    if port.shape[0] != BATCH:  # a static batch always runs whole
        return 1
    return ALIGNMENT // math.gcd(ALIGNMENT, row_bytes(port)) if device.has_offsets else slots

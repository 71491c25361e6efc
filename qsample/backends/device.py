"""Retained state in GPU memory, and the transfers around a run: what the CUDA and WebGPU back ends share.

A state tensor is either *aliased*, with input and output on one address, or written to a spare buffer whose rows are
then copied back. The two buffers cannot be swapped, because a run covers only some of the slots.

Rows that start where the device cannot bind a tensor are *staged*: copied to a buffer of their own for the run. To
keep that buffer small for the caches, such a run is cut into pieces.
"""

import math
from abc import abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qsample.backends import Arrays, Step
from qsample.backends.exposed import read_by_scorer
from qsample.backends.host import SIZING, empty_outputs, shape_in_run
from qsample.backends.memory import ALIGNMENT, Memory, Mirror, Mirrored, Tensor
from qsample.backends.pending import pending_rows, take_rows
from qsample.backends.state import SpanBackend
from qsample.bundle import Runnable
from qsample.bundle.layout import Layout, Span, row_bytes, row_shape
from qsample.bundle.manifest import DENSE, ENCODER, SCORE, STEP
from qsample.signature import BATCH, FEATURES, STEP_STATUS, TARGET_IDS, Port, Role

MAX_STAGED = 4  # rows of the caches, on a device that binds only from slot 0

DeviceType = TypeVar("DeviceType", bound=Memory)
_Tensors = dict[str, Tensor]
_Copy = tuple[int, int, int]  # on the device: target, source, size


@dataclass(frozen=True, eq=False)
class Launch:
    """Where one run's tensors are. For one graph, the same `key` means the same shapes and addresses."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    key: tuple[object, ...]
    purpose: str  # of the graph: STEP, or one that goes with it


class _Run(NamedTuple):
    """A launch, the copies of state around it, and the outputs that go to the host."""

    before: list[_Copy]
    launch: Launch
    after: list[_Copy]
    results: Mirrored


class _Prepared(NamedTuple):
    inputs: Mirrored
    step: _Run
    dense: _Run | None  # what follows if a row is pending
    score: _Run | None


class DeviceBackend(SpanBackend, Generic[DeviceType]):
    def __init__(
        self,
        device: DeviceType,
        graphs: Mapping[str, Runnable],
        outputs: Sequence[Port],
        slots: int,
        aliased: Container[str],
        positions: int = 1,
    ) -> None:
        """`graphs` are by purpose. `positions` is the most that a row samples in a step."""
        signature, self.graphs, self.can_score = graphs[STEP].signature, graphs, SCORE in graphs
        self.device, self.layout, self.outputs = device, Layout(signature.state), outputs
        self._exposed: dict[Port, tuple[int, int]] = dict.fromkeys(read_by_scorer(graphs), (0, 0))  # address, size
        self._handover = [port for port in signature.handover if all(port.name != each.name for each in outputs)]
        self._per_row = {port.name for port in signature.inputs if port.shape[0] == BATCH} | {TARGET_IDS, *SIZING}
        self._inputs, self._results = Mirror(device), {purpose: Mirror(device) for purpose in graphs}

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
            logits_bytes = slots * positions * self.layout.logits_bytes
            self._handed = {port.name: device.allocate(logits_bytes) for port in self._handover}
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
            return self._bind(rows, inputs)

        def part(arrays: Arrays, span: slice) -> Arrays:
            return {name: array[span] if name in self._per_row else array for name, array in arrays.items()}

        steps = [self._bind(rows[span], part(inputs, span)) for span in spans]

        def step(moving: Arrays) -> Arrays:
            pieces = [run(part(moving, span)) for run, span in zip(steps, spans, strict=True)]
            return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

        return step

    def encode(self, slot: int, features: np.ndarray) -> None:
        """Through buffers of its own, since a slot's row may start where the device cannot bind one."""
        ports = [port for port in self.layout.ports if port.role == Role.FIXED]
        with self.device.current():
            given = self._inputs.place({FEATURES: features[None]})
            given.views[FEATURES][0] = features
            for block in given.blocks:
                self.device.upload(block.address, block.host)
            self.execute(Launch(given.tensors, self._encoded, tuple(given.tensors.items()), ENCODER))
            for port in ports:
                self.device.copy(self._row(port, slot), self._encoded[port.name].address, row_bytes(port))
            self.device.synchronize()  # the next call writes the same pinned memory

    def copy_spans(self, spans: Sequence[Span], source: int, target: int) -> None:
        with self.device.current():
            for span in spans:
                self.device.copy(self._row(span.port, target), self._row(span.port, source), span.extent)

    def write_rows(self, rows: Mapping[Port, np.ndarray], slot: int) -> None:
        with self.device.current():
            for port, row in rows.items():
                self._history[port][:] = row.view(np.uint8)
                self.device.upload(self._row(port, slot), self._history[port])
            self.device.synchronize()  # the next call writes the same pinned memory

    def zero_rows(self, ports: Sequence[Port], slot: int) -> None:
        with self.device.current():
            for port in ports:
                self.device.zero(self._row(port, slot), row_bytes(port))

    def _row(self, port: Port, slot: int) -> int:
        return self._home[port] + slot * row_bytes(port)

    def _pieces(self, rows: range, most: int) -> list[slice]:
        """Of `rows`: those that are staged, a few at a time, then all from the first where the caches are aligned."""
        staged = min(-rows.start % self._period, len(rows))
        cuts = {*range(0, staged, max(1, min(self._most_staged, most))), *range(staged, len(rows), most), len(rows)}
        return [slice(start, stop) for start, stop in pairwise(sorted(cuts))]

    def _bind(self, rows: range, inputs: Arrays) -> Step:
        by_shapes: dict[tuple[object, ...], _Prepared] = {}

        def step(moving: Arrays) -> Arrays:
            arrays, shapes = {**inputs, **moving}, tuple((name, array.shape) for name, array in moving.items())
            with self.device.current():
                if shapes not in by_shapes:
                    by_shapes[shapes] = self._prepare(rows, arrays)
                prepared = by_shapes[shapes]
                for name, array in arrays.items():
                    prepared.inputs.views[name][...] = array
                for block in prepared.inputs.blocks:
                    self.device.upload(block.address, block.host)
                outputs = self._run(prepared.step)
                if prepared.dense is not None and len(pending := pending_rows(outputs)):
                    take_rows(outputs, self._run(prepared.dense), pending)
                return outputs if prepared.score is None else {**outputs, **self._run(prepared.score)}

        return step

    def _run(self, run: _Run) -> Arrays:
        for copy in run.before:
            self.device.copy(*copy)
        self.execute(run.launch)
        for copy in run.after:
            self.device.copy(*copy)
        for block in run.results.blocks:
            self.device.download(block.host, block.address)
        self.device.synchronize()
        return {name: view.copy() for name, view in run.results.views.items()}

    def _prepare(self, rows: range, arrays: Arrays) -> _Prepared:
        inputs = self._inputs.place(arrays)
        handed = {
            name: Tensor(self._handed[name], array.shape, array.dtype.name)
            for name, array in empty_outputs(self._handover, arrays).items()
        }
        handed |= {port.name: self._place_exposed(port, shape_in_run(port, arrays)) for port in self._exposed}
        results = self._results[STEP].place(empty_outputs(self.outputs, arrays))
        given = {port.name: inputs.tensors[port.name] for port in self.graphs[STEP].signature.inputs}
        step = self._with_state(STEP, self.layout.ports, rows, given, results, handed)
        known = inputs.tensors | results.tensors | handed
        if DENSE in self.graphs:
            known[STEP_STATUS] = known["status"]

        def following(purpose: str) -> _Run:
            signature = self.graphs[purpose].signature
            read = {port.name: known[port.name] for port in signature.inputs}
            written = self._results[purpose].place(empty_outputs(signature.outputs, arrays))
            return self._with_state(purpose, signature.state, rows, read, written, {})

        dense = following(DENSE) if DENSE in self.graphs else None
        return _Prepared(inputs, step, dense, following(SCORE) if TARGET_IDS in arrays else None)

    def _place_exposed(self, port: Port, shape: tuple[int, ...]) -> Tensor:
        """Earlier runs keep the smaller buffer that they have."""
        size = math.prod(shape) * np.dtype(port.dtype).itemsize
        if size > self._exposed[port][1]:
            self._exposed[port] = self.device.allocate(2 * size), 2 * size
        return Tensor(self._exposed[port][0], shape, port.dtype)

    def _with_state(
        self, purpose: str, state: Sequence[Port], rows: range, given: _Tensors, results: Mirrored, handed: _Tensors
    ) -> _Run:
        """A run of a graph that also reads and writes these rows of `state`."""
        inputs, outputs, before, after = dict(given), results.tensors | handed, [], []
        by_name = {port.name: port for port in self.layout.ports}
        for port in state:
            kept = by_name[port.name]
            home, size = self._row(kept, rows.start), len(rows) * row_bytes(port)
            source = self._stage[kept] if rows.start % self._periods[kept] else home
            shape = (len(rows), *row_shape(port))
            inputs[port.name] = Tensor(source, shape, port.dtype)
            if source != home:
                before.append((source, home, size))
            if port.output:
                target = self._spare.get(kept, source)
                outputs[port.output] = Tensor(target, shape, port.dtype)
                if target != home:
                    after.append((home, target, size))
        key = (rows, *given.items(), *results.tensors.items(), *handed.items())
        return _Run(before, Launch(inputs, outputs, key, purpose), after, results)


def _period(port: Port, device: Memory, slots: int) -> int:
    """Every how many rows a tensor can start."""
    if port.shape[0] != BATCH:  # a static batch always runs whole
        return 1
    return ALIGNMENT // math.gcd(ALIGNMENT, row_bytes(port)) if device.has_offsets else slots

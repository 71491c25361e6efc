"""The GPU as the back end uses it: transfers through pinned memory, compiled kernels, and graphs of launches."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from qsample.backends.cuda.driver import Device
from qsample.backends.native_cuda.launches import Buffer, Launch
from qsample.backends.native_cuda.requirements import compiler_for

STAGING_BYTES = 1 << 24
ALIGNMENT = 16
FIRST_TO_OVERLAP = 90  # the architecture from which a kernel can begin while the one before it runs


class Gpu(Device):
    """All work goes on the one stream, so it happens in the order that it was asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.compiler = compiler_for(self.call)
        self._functions: dict[str, Any] = {}
        with self.current():
            self._staging = self.allocate_pinned(STAGING_BYTES)
        self._staged = 0  # the bytes that transfers may still be using

    def buffer(self, row_bytes: int, rows: int = 1) -> Buffer:
        return Buffer(row_bytes, rows, self.allocate(row_bytes * rows))

    def copy_row(self, buffer: Buffer, source: int, target: int) -> None:
        if source != target:
            size = buffer.row_bytes
            self.copy(buffer.address + target * size, buffer.address + source * size, size)

    def send(self, address: int, array: np.ndarray, dtype: DTypeLike | None = None) -> None:
        """Upload an array, perhaps in another type. It may be changed as soon as this returns."""
        values, kind = array.reshape(-1), np.dtype(dtype or array.dtype)
        for start in range(0, len(values), most := STAGING_BYTES // kind.itemsize):
            piece = values[start : start + most]
            staged = self._stage(len(piece) * kind.itemsize).view(kind)
            staged[:] = piece
            self.upload(address + start * kind.itemsize, staged)

    def upload_all(self, arrays: Sequence[np.ndarray], dtype: np.dtype) -> Buffer:
        """New memory with arrays of one size, one after another."""
        size = arrays[0].size * dtype.itemsize
        buffer = Buffer(size, len(arrays), self.allocate(size * len(arrays), zeroed=False))
        for number, array in enumerate(arrays):
            self.send(buffer.address + number * size, array, dtype)
        return buffer

    def read(self, address: int, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        """Wait for all the work so far, and download an array."""
        array = np.empty(shape, dtype)
        raw = array.reshape(-1).view(np.uint8)
        for start in range(0, len(raw), STAGING_BYTES):
            staged = self._stage(min(STAGING_BYTES, len(raw) - start))
            self.download(staged, address + start)
            self.synchronize()
            raw[start : start + len(staged)] = staged
        return array

    def _stage(self, size: int) -> np.ndarray:
        if self._staged + size > STAGING_BYTES:
            self.synchronize()
            self._staged = 0
        start, self._staged = self._staged, self._staged + size + -size % ALIGNMENT
        return self._staging[start : start + size]

    def load(self, launches: Iterable[Launch]) -> None:
        """Compile the kernels that are new."""
        new = {launch.kernel for launch in launches if launch.kernel.name not in self._functions}
        if not new:
            return
        for kernels, binary in self.compiler.modules(new):
            module = self.own("cuModuleUnload", self.call("cuModuleLoadData", binary))
            for kernel in kernels:
                self._functions[kernel.name] = self.call("cuModuleGetFunction", module, kernel.name.encode())

    def graph_of(self, launches: Sequence[Launch]) -> Any:
        """Capture the launches, for `replay`. Only the first waits in full for what comes before it."""
        self.load(launches)
        may_overlap = self.compiler.architecture >= FIRST_TO_OVERLAP

        def enqueue() -> None:
            for number, launch in enumerate(launches):
                self._launch(launch, may_overlap and number > 0)

        return self.record(enqueue)

    def _launch(self, launch: Launch, overlaps: bool) -> None:
        api = self.call.api
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *launch.grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = 0, self.stream
        if overlaps:
            attribute = api.CUlaunchAttribute()
            attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        words = launch.words()
        parameters = np.array([words.ctypes.data], np.uint64)
        self.call("cuLaunchKernelEx", config, self._functions[launch.kernel.name], parameters.ctypes.data, 0)


class Mailbox:
    """Downloads of one buffer that the host collects later. There is room for two, so one step can run ahead."""

    def __init__(self, gpu: Gpu, source: Buffer) -> None:
        self._gpu, self._source = gpu, source
        flags = int(gpu.call.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        events = [gpu.own("cuEventDestroy", gpu.call("cuEventCreate", flags)) for _ in range(2)]
        self._places = cycle([(event, gpu.allocate_pinned(source.rows * source.row_bytes)) for event in events])

    def ask(self, rows: int) -> Callable[[], np.ndarray]:
        """Queue a download of the first rows. The result waits for it, but not for any later work."""
        event, pinned = next(self._places)
        wanted = pinned[: rows * self._source.row_bytes]
        self._gpu.download(wanted, self._source.address)
        self._gpu.call("cuEventRecord", event, self._gpu.stream)
        return partial(self._collect, event, wanted)

    def _collect(self, event: Any, wanted: np.ndarray) -> np.ndarray:
        with self._gpu.current():
            self._gpu.call("cuEventSynchronize", event)
        return wanted.copy()

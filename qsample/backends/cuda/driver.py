"""The CUDA driver, through cuda-bindings: memory, one stream and graph capture on the first visible GPU."""

import ctypes
import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from qsample.errors import QsampleError, first_line


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # in bytes

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


class Driver:
    """Calls the driver's functions by name, and raises when one fails. It cannot be made without a GPU."""

    def __init__(self) -> None:
        try:
            self.api: Any = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            raise QsampleError(
                f"cuda-bindings is needed to use a GPU ({first_line(error)}). Run `pip install cuda-bindings`."
            ) from error
        try:
            self("cuInit", 0)
        except (QsampleError, RuntimeError, OSError) as error:  # the last two: there is no driver to load
            raise QsampleError(f"no NVIDIA GPU is usable: {first_line(error)}") from error
        if not self("cuDeviceGetCount"):
            raise QsampleError("no NVIDIA GPU is usable: the driver sees none")

    def __call__(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, name)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise QsampleError(f"{name} failed with {status.name}")
        return results[0] if len(results) == 1 else results

    def gpu(self, index: int = 0) -> Gpu:
        device, attributes = self("cuDeviceGet", index), self.api.CUdevice_attribute
        major = self("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        name = self("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
        return Gpu(name, (major, minor), self("cuDeviceTotalMem", device))


class Device:
    """The first GPU and one stream on it, for use inside `current()`. Its memory is freed when it is collected."""

    has_offsets = True

    def __init__(self) -> None:
        self._call = Driver()
        # TensorRT and ONNX Runtime use the primary context too, and may outlive us, so it is never released.
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", 0))
        with self.current():
            self._stream = self._call("cuStreamCreate", int(self._call.api.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(self._stream)
        self._owned: list[tuple[str, Any]] = [("cuStreamDestroy", self._stream)]  # (the call that frees it, a handle)
        weakref.finalize(self, _release, self._call, self._context, self._stream, self._owned).atexit = False

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the GPU's context current in the calling thread, which may be any thread."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def free_memory(self) -> int:
        return self._call("cuMemGetInfo")[0]

    def allocate(self, size: int) -> int:
        """Allocate zeroed device memory, on a 256-byte boundary."""
        address = int(self._call("cuMemAlloc", max(1, size)))
        self._owned.append(("cuMemFree", address))
        self.zero(address, max(1, size))
        return address

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Allocate host bytes that the GPU can copy to and from on its own. They must not outlive this object."""
        address = int(self._call("cuMemAllocHost", size))
        self._owned.append(("cuMemFreeHost", address))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def zero(self, address: int, size: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def upload(self, target: int, source: np.ndarray) -> None:
        self._call("cuMemcpyHtoDAsync", target, source.ctypes.data, source.nbytes, self._stream)

    def download(self, target: np.ndarray, source: int) -> None:
        self._call("cuMemcpyDtoHAsync", target.ctypes.data, source, target.nbytes, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def capture(self, enqueue: Callable[[], bool]) -> Any | None:
        """Record what `enqueue` puts on the stream, without running it. Returns None if CUDA cannot record it."""
        mode = self._call.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL  # other threads are unaffected
        graph = executable = None
        with suppress(QsampleError):
            self._call("cuStreamBeginCapture", self._stream, mode)
            try:
                enqueued = enqueue()
            finally:  # only this takes the stream out of capture, even after a failure
                graph = self._call("cuStreamEndCapture", self._stream)
            if enqueued:
                executable = self._call("cuGraphInstantiate", graph, 0)
                self._owned.append(("cuGraphExecDestroy", executable))
        if graph is not None:
            self._call("cuGraphDestroy", graph)
        return executable

    def replay(self, executable: Any) -> None:
        self._call("cuGraphLaunch", executable, self._stream)

    def discard(self, executable: Any) -> None:
        self._owned[:] = [entry for entry in self._owned if entry[1] is not executable]
        self._call("cuGraphExecDestroy", executable)


def _release(call: Driver, context: Any, stream: Any, owned: list[tuple[str, Any]]) -> None:
    with suppress(QsampleError):
        call("cuCtxPushCurrent", context)
        for name, handle in [("cuStreamSynchronize", stream), *reversed(owned)]:
            with suppress(QsampleError):  # after a fault every call fails, and nobody is left to tell
                call(name, handle)
        call("cuCtxPopCurrent")

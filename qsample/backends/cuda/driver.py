"""The CUDA driver, through cuda-bindings: memory, one stream and graph capture on the first visible GPU."""

import ctypes
import gc
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from qsample.backends import forks
from qsample.errors import QsampleError, first_line

# After one of these, the driver refuses every later call of this process.
_FATAL = """
    ASSERT CONTAINED CONTEXT_IS_DESTROYED DEVICE_UNAVAILABLE ECC_UNCORRECTABLE EXTERNAL_DEVICE HARDWARE_STACK_ERROR
    ILLEGAL_ADDRESS ILLEGAL_INSTRUCTION INVALID_ADDRESS_SPACE INVALID_PC LAUNCH_FAILED LAUNCH_TIMEOUT MISALIGNED_ADDRESS
    MPS_CLIENT_TERMINATED TENSOR_MEMORY_LEAK UNKNOWN
""".split()  # noqa: SIM905
_capturing = threading.RLock()
_SMALLER = "Free some, or lower --slots, --max-context or --kv-cache-memory, or export with --quantize."


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # in bytes

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability[0]}.{self.capability[1]})"


class Driver:
    """Calls the driver's functions by name, and raises when one fails. It cannot be made without a GPU."""

    started_by: int | None = None  # the process that first used the driver. A forked child of it cannot

    def __init__(self) -> None:
        if Driver.started_by not in (None, os.getpid()):
            raise QsampleError(f"this process was forked from one that uses the GPU. {forks.ADVICE}", code="forked")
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
        Driver.started_by = os.getpid()

    def __call__(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, name)(*arguments)
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise _failure(name, status.name)
        return results[0] if len(results) == 1 else results

    def gpu(self, index: int = 0) -> Gpu:
        device, attributes = self("cuDeviceGet", index), self.api.CUdevice_attribute
        major = self("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        name = self("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace")
        return Gpu(name, (major, minor), self("cuDeviceTotalMem", device))


def _failure(call: str, status: str) -> QsampleError:
    what, kind = f"{call} failed with {status}", status.removeprefix("CUDA_ERROR_")
    if kind == "OUT_OF_MEMORY":
        return QsampleError(f"the GPU is out of memory ({what}). {_SMALLER}", code="gpu_memory")
    if kind in _FATAL and call != "cuInit":
        return QsampleError(f"the GPU is lost to this process ({what}). Start the program again.", code="gpu_lost")
    return QsampleError(what)


class Device:
    """The first GPU and one stream on it, for use inside `current()`. Its memory is freed when it is collected."""

    has_offsets = True

    def __init__(self) -> None:
        self.call = Driver()
        # TensorRT and ONNX Runtime use the primary context too, and may outlive us, so it is never released.
        self._context = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", 0))
        with self.current():
            self._stream = self.call("cuStreamCreate", int(self.call.api.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(self._stream)
        self._owned: list[tuple[str, Any]] = [("cuStreamDestroy", self._stream)]  # (the call that frees it, a handle)
        weakref.finalize(self, _release, self.call, self._context, self._stream, self._owned).atexit = False

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the GPU's context current in the calling thread, which may be any thread."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def free_memory(self) -> int:
        return self.call("cuMemGetInfo")[0]

    def own(self, free: str, handle: Any) -> Any:
        """Keep a handle until this object is collected, and then give it to the driver's function `free`."""
        self._owned.append((free, handle))
        return handle

    def allocate(self, size: int, zeroed: bool = True) -> int:
        """Allocate device memory, on a 256-byte boundary."""
        address = self.own("cuMemFree", int(self.call("cuMemAlloc", max(1, size))))
        if zeroed:
            self.zero(address, max(1, size))
        return address

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Allocate host bytes that the GPU can copy to and from on its own. They must not outlive this object."""
        address = self.own("cuMemFreeHost", int(self.call("cuMemAllocHost", size)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def zero(self, address: int, size: int) -> None:
        self.call("cuMemsetD8Async", address, 0, size, self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def upload(self, target: int, source: np.ndarray) -> None:
        self.call("cuMemcpyHtoDAsync", target, source.ctypes.data, source.nbytes, self._stream)

    def download(self, target: np.ndarray, source: int) -> None:
        self.call("cuMemcpyDtoHAsync", target.ctypes.data, source, target.nbytes, self._stream)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", self._stream)

    def record(self, enqueue: Callable[[], None]) -> Any:
        """Record what `enqueue` puts on the stream, without running it, for `replay`."""
        mode = self.call.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL  # other threads are unaffected
        with _without_collecting():
            self.call("cuStreamBeginCapture", self._stream, mode)
            try:
                enqueue()
            except BaseException:
                with suppress(QsampleError):  # only this takes the stream out of capture
                    self.call("cuGraphDestroy", self.call("cuStreamEndCapture", self._stream))
                raise
            graph = self.call("cuStreamEndCapture", self._stream)
        try:
            return self.own("cuGraphExecDestroy", self.call("cuGraphInstantiate", graph, 0))
        finally:
            self.call("cuGraphDestroy", graph)

    def capture(self, enqueue: Callable[[], bool]) -> Any | None:
        """As `record`, for another library's work. Returns None if `enqueue` fails, or CUDA cannot record it."""

        def checked() -> None:
            if not enqueue():
                raise QsampleError

        with suppress(QsampleError):
            return self.record(checked)
        return None

    def replay(self, executable: Any) -> None:
        self.call("cuGraphLaunch", executable, self._stream)

    def discard(self, executable: Any) -> None:
        self._owned[:] = [entry for entry in self._owned if entry[1] is not executable]
        self.call("cuGraphExecDestroy", executable)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Collecting another model would free its memory, which a thread may not do while it captures."""
    with _capturing:  # the collector's switch is for all threads
        was_on = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_on:
                gc.enable()


def _release(call: Driver, context: Any, stream: Any, owned: list[tuple[str, Any]]) -> None:
    with suppress(QsampleError):
        call("cuCtxPushCurrent", context)
        for name, handle in [("cuStreamSynchronize", stream), *reversed(owned)]:
            with suppress(QsampleError):  # after a fault every call fails, and nobody is left to tell
                call(name, handle)
        call("cuCtxPopCurrent")

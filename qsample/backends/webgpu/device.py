"""WebGPU's memory, through ONNX Runtime's plug-in provider.

A buffer has a handle and no address, and a tensor always starts at its buffer's first byte. So each buffer is given
a range of made-up addresses, and a copy that starts inside one is a small graph that runs on the device.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

from qsample.backends.device.memory import Tensor
from qsample.backends.onnxruntime.cpu import graph_source, session_options
from qsample.errors import QsampleError, first_line

WORD = 4  # the fewest bytes that WebGPU moves
NO_GPU = "WebGPU finds no GPU. On Linux it needs libvulkan.so.1 and the GPU's Vulkan driver."
_STRIDE = 1 << 40  # the distance between the made-up addresses of two buffers
_LOCK = threading.RLock()  # the sessions of a process share one queue, which the provider does not guard

# The input `target` and the output are one buffer. The four bounds stay on the host, where `Range` reads them.
_COPY_WORDS = """<ir_version: 10, opset_import: ["": 21]>
copy (int32[N] target, int32[M] source, int32 first, int32 stop, int32 source_first, int32 source_stop)
    => (int32[N] written) <int32 one = {1}> {
    from = Range(source_first, source_stop, one)
    to = Range(first, stop, one)
    words = Gather(source, from)
    written = ScatterElements(target, to, words)
}"""
# Only rows of booleans start or end inside a word. Such buffers are small, so all before `stop` is rewritten.
_COPY_BOOLEANS = """<ir_version: 10, opset_import: ["": 21]>
copy (bool[N] target, bool[M] source, int32 first, int32 stop, int32 source_first, int32 source_stop)
    => (bool[N] written) <int32 one = {1}, int32 zero = {0}> {
    from = Range(source_first, source_stop, one)
    to = Range(first, stop, one)
    old = Cast<to = 6>(target)
    new = Cast<to = 6>(source)
    picked = Gather(new, from)
    merged = ScatterElements(old, to, picked)
    written = Greater(merged, zero)
}"""


@cache
def _adapter() -> Any:
    try:
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    except Exception as error:
        raise QsampleError(f"ONNX Runtime {ort.__version__} cannot load WebGPU: {first_line(error)}") from error
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


def open_session(
    graph: Path | bytes, threads: int | None = 1, capture: bool = False, extra_outputs: Sequence[str] = ()
) -> Any:
    adapter = _adapter()
    if not adapter:
        raise QsampleError(NO_GPU)
    options = session_options(threads)
    options.enable_mem_pattern = False  # a memory pattern would make tensors start inside a buffer
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(adapter, {"enableInt64": "1", "enableGraphCapture": str(int(capture))})
    source = graph_source(graph, extra_outputs, options) if isinstance(graph, Path) else graph
    try:
        return ort.InferenceSession(source, options, enable_fallback=False)
    except Exception as error:
        if "Failed to get a WebGPU adapter" in str(error):  # the first session is what asks for an adapter
            raise QsampleError(NO_GPU) from error
        raise


class WebGpuDevice:
    """The GPU's memory. Buffers are freed only when this object is collected."""

    has_offsets = False

    def __init__(self) -> None:
        with self.current():
            self._copy_words, self._copy_booleans = (
                open_session(onnx.parser.parse_model(text).SerializeToString())
                for text in (_COPY_WORDS, _COPY_BOOLEANS)
            )
        self._buffers: list[Any] = []
        self._scratch, self._scratch_size = 0, 0

    @contextmanager
    def current(self) -> Iterator[None]:
        with _LOCK:
            try:
                yield
            except QsampleError:
                raise
            except Exception as error:  # ONNX Runtime's errors have no base class of their own
                raise QsampleError(f"WebGPU failed: {first_line(error)}") from error

    def free_memory(self) -> int:
        return sys.maxsize  # WebGPU does not report how much memory is free

    def allocate(self, size: int) -> int:
        """Make a buffer of zeros, and return its made-up address."""
        words = _words(max(1, size))
        buffer = self._copy_words.create_ortvalue_from_shape_and_type([words], np.int32, "webgpu")
        buffer.update_inplace(np.zeros(words, np.int32))
        self._buffers.append(buffer)
        return (len(self._buffers) - 1) * _STRIDE

    def allocate_pinned(self, size: int) -> np.ndarray:
        return np.zeros(size, np.uint8)

    def value(self, tensor: Tensor) -> Any:
        """Wrap the start of a buffer in an OrtValue, which only an I/O binding can make from a buffer's handle."""
        index, offset = divmod(tensor.address, _STRIDE)
        assert offset == 0, "a tensor cannot start inside a buffer"
        binding, handle = self._copy_words.io_binding(), self._buffers[index].data_ptr()
        binding.bind_output("written", "webgpu", 0, np.dtype(tensor.dtype).type, tensor.shape, handle)
        return binding.get_outputs()[0]

    def zero(self, address: int, size: int) -> None:
        self.upload(address, np.zeros(size, np.uint8))

    def copy(self, target: int, source: int, size: int) -> None:
        first, source_first = target % _STRIDE, source % _STRIDE
        in_words = first % WORD == source_first % WORD == size % WORD == 0
        if in_words and first == source_first == 0:
            self._head(target, size).update_inplace(self._head(source, size))
            return
        session, dtype, unit = (self._copy_words, "int32", WORD) if in_words else (self._copy_booleans, "bool", 1)
        written = self._head(target - first, first + size, dtype)
        binding = session.io_binding()
        binding.bind_ortvalue_input("target", written)
        binding.bind_ortvalue_input("source", self._head(source - source_first, source_first + size, dtype))
        binding.bind_ortvalue_output("written", written)
        bounds = {"first": first, "stop": first + size, "source_first": source_first}
        for name, offset in (bounds | {"source_stop": source_first + size}).items():
            binding.bind_cpu_input(name, np.array(offset // unit, np.int32))
        session.run_with_iobinding(binding)

    def upload(self, target: int, source: np.ndarray) -> None:
        if target % _STRIDE == source.size % WORD == 0:
            self._head(target, source.size).update_inplace(source.view(np.int32))
            return
        if source.size > self._scratch_size:
            self._scratch, self._scratch_size = self.allocate(source.size), source.size
        self.upload(self._scratch, np.pad(source, (0, -source.size % WORD)))
        self.copy(target, self._scratch, source.size)

    def download(self, target: np.ndarray, source: int) -> None:
        """Fetch whole words from the start of a buffer."""
        host = ort.OrtValue.ortvalue_from_numpy(target.view(np.int32))
        ort.copy_tensors([self._head(source, target.size)], [host])

    def synchronize(self) -> None:
        """Do nothing: uploads and downloads have finished with the host's array by the time that they return."""

    def _head(self, address: int, size: int, dtype: str = "int32") -> Any:
        """An OrtValue of the words that hold a buffer's first `size` bytes."""
        return self.value(Tensor(address, (_words(size) * WORD // np.dtype(dtype).itemsize,), dtype))


def _words(size: int) -> int:
    return -(-size // WORD)

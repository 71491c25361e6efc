"""A stand-in for `cuda.bindings.driver` over host memory, as strict as the documentation allows a driver to be.

Work waits on its stream until someone synchronizes, new memory holds garbage, a device address is useless on the host,
and a context is current in one thread only. A broken rule is an AssertionError.
"""

import enum
import threading
from collections import Counter

import numpy as np

DEVICE_BASE = 1 << 60


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901


OK = CUresult.CUDA_SUCCESS


class Stream:
    def __init__(self):
        self.pending, self.captured, self.spoiled = [], None, False

    def __int__(self):
        return id(self)

    def put(self, work):
        (self.pending if self.captured is None else self.captured).append(work)


class Gpu:
    """The machine behind the driver. Tests change its facts and read its counters."""

    def __init__(self):
        self.name, self.capability, self.memory, self.present = "Stand-in GPU", (8, 9), 1 << 30, True
        self.device, self.pinned, self.streams, self.graphs = {}, {}, {}, {}
        self.counts, self.threads, self.next_address = Counter(), threading.local(), DEVICE_BASE

    @property
    def contexts(self):
        return vars(self.threads).setdefault("stack", [])

    def check_context(self):
        assert self.contexts, "no context is current in this thread"

    def stream(self, handle):
        self.check_context()
        return self.streams[int(handle)]

    def free(self):
        return self.memory - sum(block.size for block in self.device.values())

    def view(self, address, size, blocks=None):
        for start, block in list((self.device if blocks is None else blocks).items()):
            if start <= address and address + size <= start + block.size:
                return block[address - start : address - start + size]
        raise AssertionError(f"{size} bytes at {address:#x} are not inside one allocation")

    def array(self, address, shape, dtype):
        return self.view(address, int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


class Driver:
    CUresult = CUresult
    CUstream_flags = enum.IntEnum("CUstream_flags", {"CU_STREAM_NON_BLOCKING": 1})
    CUstreamCaptureMode = enum.IntEnum("CUstreamCaptureMode", {"CU_STREAM_CAPTURE_MODE_THREAD_LOCAL": 1})
    CUdevice_attribute = enum.IntEnum(
        "CUdevice_attribute",
        {"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75, "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76},
    )

    def __init__(self, gpu):
        self._gpu = gpu

    def cuInit(self, flags):
        return (OK if self._gpu.present else CUresult.CUDA_ERROR_NO_DEVICE,)

    def cuDriverGetVersion(self):
        return OK, 13010

    def cuDeviceGetCount(self):
        return OK, 1

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetName(self, length, device):
        return OK, (self._gpu.name.encode() + b"\0").ljust(length, b" ")

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, self._gpu.capability[attribute - 75]

    def cuDeviceTotalMem(self, device):
        return OK, self._gpu.memory

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, "primary"

    def cuCtxPushCurrent(self, context):
        self._gpu.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self._gpu.contexts.pop()

    def cuMemGetInfo(self):
        self._gpu.check_context()
        return OK, self._gpu.free(), self._gpu.memory

    def cuMemAlloc(self, size):
        gpu = self._gpu
        gpu.check_context()
        assert size > 0
        if size > gpu.free():
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        address, gpu.next_address = gpu.next_address, gpu.next_address + (size // 256 + 2) * 256
        gpu.device[address] = np.full(size, 0xFF, np.uint8)  # NaN, as a float
        return OK, address

    def cuMemFree(self, address):
        self._gpu.check_context()
        del self._gpu.device[address]
        return (OK,)

    def cuMemAllocHost(self, size):
        self._gpu.check_context()
        block = np.full(size, 0xFF, np.uint8)
        self._gpu.pinned[block.ctypes.data] = block
        return OK, block.ctypes.data

    def cuMemFreeHost(self, address):
        del self._gpu.pinned[address]
        return (OK,)

    def cuStreamCreate(self, flags):
        self._gpu.check_context()
        stream = Stream()
        self._gpu.streams[int(stream)] = stream
        return OK, stream

    def cuStreamDestroy(self, stream):
        del self._gpu.streams[int(stream)]
        return (OK,)

    def cuStreamSynchronize(self, handle):
        stream = self._gpu.stream(handle)
        assert stream.captured is None, "a stream cannot be synchronized during capture"
        pending, stream.pending = stream.pending, []
        for work in pending:
            work()
        return (OK,)

    def cuMemsetD8Async(self, address, value, size, stream):
        self._gpu.stream(stream).put(lambda: self._gpu.view(address, size).fill(value))
        return (OK,)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        assert abs(target - source) >= size, "the ranges overlap"
        return self._copy(self._gpu.view(target, size), self._gpu.view(source, size), stream, "bytes copied")

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        gpu = self._gpu
        return self._copy(gpu.view(target, size), gpu.view(source, size, gpu.pinned), stream, "bytes uploaded")

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        gpu = self._gpu
        return self._copy(gpu.view(target, size, gpu.pinned), gpu.view(source, size), stream, "bytes downloaded")

    def _copy(self, target, source, stream, counter):
        self._gpu.counts[counter] += source.size
        self._gpu.stream(stream).put(lambda: np.copyto(target, source))
        return (OK,)

    def cuStreamBeginCapture(self, handle, mode):
        stream = self._gpu.stream(handle)
        assert stream.captured is None
        stream.captured, stream.spoiled = [], False
        self._gpu.counts["captures"] += 1
        return (OK,)

    def cuStreamEndCapture(self, handle):
        stream = self._gpu.stream(handle)
        graph, stream.captured = stream.captured, None
        if stream.spoiled:
            return CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        self._gpu.graphs[id(graph)] = graph
        return OK, graph

    def cuGraphInstantiate(self, graph, flags):
        executable = list(self._gpu.graphs[id(graph)])
        self._gpu.graphs[id(executable)] = executable
        return OK, executable

    def cuGraphLaunch(self, executable, stream):
        self._gpu.counts["replays"] += 1
        for work in self._gpu.graphs[id(executable)]:
            self._gpu.stream(stream).put(work)
        return (OK,)

    def cuGraphDestroy(self, graph):
        del self._gpu.graphs[id(graph)]
        return (OK,)

    cuGraphExecDestroy = cuGraphDestroy

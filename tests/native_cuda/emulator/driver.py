"""The stand-in for the driver, with the emulator's process as its GPU. A fault there is a lost device here."""

import ctypes
import enum
import json
import os
import struct
import subprocess
from contextlib import suppress
from types import SimpleNamespace

from filelock import FileLock

from qsample.user_cache import key_of
from tests.backends import fake_cuda
from tests.backends.fake_cuda import OK, CUresult
from tests.native_cuda.emulator.nvrtc import COMPILER, HERE, SANITIZERS

ALLOCATE, FREE, WRITE, READ, FILL, COPY, FIND, LAUNCH = range(8)


def built(folder):
    """The emulator's own loops are not instrumented, but the memory that it allocates and copies is checked."""
    program = folder / f"machine-{key_of([(HERE / name).read_bytes() for name in ('machine.cpp', 'threads.h')])}"
    with FileLock(f"{program}.lock"):
        if not program.exists():
            subprocess.run([*COMPILER, "-O2", "-c", HERE / "machine.cpp", "-o", f"{program}.o"], check=True)
            subprocess.run([*COMPILER, *SANITIZERS, "-rdynamic", f"{program}.o", "-o", program], check=True)
    return program


class Machine(fake_cuda.Gpu):
    def __init__(self, folder, seed):
        super().__init__()
        self.name, self.capability, self.calls, self.is_lost = "Emulated GPU", (9, 0), [], False
        folder.mkdir(exist_ok=True)
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([built(folder), str(seed)], env=environment, **pipes)

    def free(self):
        return self.memory - sum(self.device.values())

    def tell(self, kind, address=0, size=0, x=0, y=0, threads=0, payload=b""):
        if not self.process.stdin.closed:  # a model may be collected after its test
            self.process.stdin.write(struct.pack("6Q", kind, address, size, x, y, threads))
            self.process.stdin.write(payload)

    def listen(self, size):
        if self.process.stdin.closed:
            raise BrokenPipeError
        self.process.stdin.flush()
        if len(answer := self.process.stdout.read(size)) < size:
            raise BrokenPipeError
        return answer

    def read(self, address, size):
        self.tell(READ, address, size)
        return self.listen(size + 1)[:-1]

    def close(self):
        self.process.kill()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.stdout.close()
        self.process.wait()


class CUlaunchConfig(SimpleNamespace):
    attrs, numAttrs = (), 0


class CUlaunchAttribute:
    def __init__(self):
        self.value = SimpleNamespace()


class Driver(fake_cuda.Driver):
    CUlaunchConfig, CUlaunchAttribute = CUlaunchConfig, CUlaunchAttribute
    CUevent_flags = enum.IntEnum("CUevent_flags", {"CU_EVENT_DISABLE_TIMING": 2})
    CUlaunchAttributeID = enum.IntEnum(
        "CUlaunchAttributeID", {"CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": 6}
    )

    def __getattribute__(self, name):
        """Note each call. Once the process has died, all but those that change the current context fail."""
        found = super().__getattribute__(name)
        if not name.startswith("cu"):
            return found

        def call(*arguments):
            self._gpu.calls.append((name, arguments))
            with suppress(BrokenPipeError):
                if not self._gpu.is_lost or name.startswith("cuCtx"):
                    return found(*arguments)
            self._gpu.is_lost = True
            return (CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)

        return call

    def cuMemAlloc(self, size):
        gpu = self._gpu
        gpu.check_context()
        assert size > 0
        if size > gpu.free():
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        gpu.tell(ALLOCATE, size=size)
        address = int.from_bytes(gpu.listen(8), "little")
        gpu.device[address] = size
        return OK, address

    def cuMemFree(self, address):
        self._gpu.tell(FREE, address)
        return super().cuMemFree(address)

    def _later(self, stream, *command, **more):
        self._gpu.stream(stream).put(lambda: self._gpu.tell(*command, **more))
        return (OK,)

    def cuMemsetD8Async(self, address, value, size, stream):
        return self._later(stream, FILL, address, size, value)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        return self._later(stream, COPY, target, size, source)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        return self._later(stream, WRITE, target, size, payload=self._gpu.view(source, size, self._gpu.pinned).data)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        pinned = self._gpu.view(target, size, self._gpu.pinned).data
        self._gpu.stream(stream).put(lambda: pinned.__setitem__(slice(None), self._gpu.read(source, size)))
        return (OK,)

    def cuStreamSynchronize(self, handle):
        status = super().cuStreamSynchronize(handle)
        self._gpu.read(0, 0)  # which is answered after all that came before
        return status

    def cuEventCreate(self, flags):
        self._gpu.check_context()
        return OK, SimpleNamespace(stream=None, mark=None)

    def cuEventRecord(self, event, stream):
        event.stream, event.mark = self._gpu.stream(stream), lambda: None
        event.stream.put(event.mark)
        return (OK,)

    def cuEventSynchronize(self, event):
        """What was queued after the event stays undone."""
        self._gpu.check_context()
        while event.mark in event.stream.pending:
            event.stream.pending.pop(0)()
        return (OK,)

    def cuEventDestroy(self, event):
        self._gpu.check_context()
        return (OK,)

    def cuModuleLoadData(self, binary):
        self._gpu.check_context()
        return OK, json.loads(binary)

    def cuModuleGetFunction(self, module, name):
        library, threads, words = module[name.decode()]
        text = library.encode() + b"\0" + name + b"\0"
        self._gpu.tell(FIND, size=len(text), x=len(library.encode()) + 1, payload=text)
        return OK, SimpleNamespace(address=int.from_bytes(self._gpu.listen(8), "little"), threads=threads, words=words)

    cuModuleUnload = cuEventDestroy

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        """The arguments are copied now, as a capture does."""
        stream, grid = self._gpu.stream(config.hStream), (config.gridDimX, config.gridDimY)
        assert (config.gridDimZ, config.blockDimY, config.blockDimZ, config.sharedMemBytes, extra) == (1, 1, 1, 0, 0)
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < config.blockDimX <= function.threads <= 1024
        assert len(config.attrs) == config.numAttrs and function.words <= 512
        assert not config.attrs or (self._gpu.capability >= (9, 0) and stream.captured), "it has no kernel to overlap"
        words = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 8 * function.words)
        return self._later(stream, LAUNCH, function.address, len(words), *grid, config.blockDimX, payload=words)

"""Compile kernels with NVRTC, and keep the result in the user's cache."""

import importlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import groupby
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import xxhash

from qsample import user_cache
from qsample.backends.native_cuda.launches import Kernel
from qsample.errors import QsampleError, first_line
from qsample.staging import staged_file

INSTALL = "Install qsample with the extra `cuda`."
# The last four keep the CPU's bits: nothing is fused, flushed to zero or approximated.
OPTIONS = ("--std=c++20", "-default-device", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_CHECKSUM_BYTES = 16


@cache
def headers() -> dict[str, bytes]:
    found = (file for file in (files("qsample.kernels") / "cuda").iterdir() if file.name.endswith(".cuh"))
    return {file.name: file.read_bytes() for file in sorted(found, key=lambda file: file.name)}


def source_of(kernels: Iterable[Kernel]) -> str:
    return "\n".join(['#include "kernels.cuh"\n', *(kernel.text for kernel in kernels)])


class Compiler:
    """NVRTC, for GPUs of one compute capability. It needs no GPU itself."""

    def __init__(self, capability: tuple[int, int]) -> None:
        try:
            self._api: Any = importlib.import_module("cuda.bindings.nvrtc")
            self.version = tuple(self._call("nvrtcVersion"))
        except (ImportError, RuntimeError, OSError) as error:  # the last two: the bindings find no library to load
            raise QsampleError(f"NVRTC cannot be loaded ({first_line(error):.100}). {INSTALL}") from error
        self.architecture = 10 * capability[0] + capability[1]
        if self.architecture not in self._call("nvrtcGetSupportedArchs"):
            named = "NVRTC {}.{} does not know compute capability {}.{}".format(*self.version, *capability)
            raise QsampleError(f"{named}. Upgrade nvidia-cuda-nvrtc.")

    @property
    def identity(self) -> object:
        """All that a compiled kernel depends on, beside its own text."""
        return self.version, self.architecture, OPTIONS, headers()

    def modules(self, kernels: Iterable[Kernel]) -> list[tuple[list[Kernel], bytes]]:
        """A binary for the kernels of each function. So every core compiles, and models that are alike share some."""
        groups = [list(group) for _, group in groupby(sorted(kernels), key=lambda kernel: kernel.function)]
        with ThreadPool() as threads:  # an executor would refuse work once the main thread has returned
            return list(zip(groups, threads.map(self._cached, map(source_of, groups), 1), strict=True))

    def _cached(self, source: str) -> bytes:
        """As `compile`. The driver cannot tell a damaged binary, so the cache keeps a checksum before it."""
        path = user_cache.entry("cuda-kernels", (self.identity, source))
        with suppress(OSError):
            stored = path.read_bytes()
            if xxhash.xxh3_128_digest(stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]:
                return stored[_CHECKSUM_BYTES:]
        binary, _ = self.compile(source)
        keep(path, xxhash.xxh3_128_digest(binary) + binary)
        return binary

    def compile(self, source: str, *more_options: str) -> tuple[bytes, str]:
        """The GPU's machine code, and the compiler's log."""
        names = [name.encode() for name in headers()]
        program = self._call(
            "nvrtcCreateProgram", source.encode(), b"program.cu", len(names), list(headers().values()), names
        )
        try:
            options = [
                each.encode() for each in (f"--gpu-architecture=sm_{self.architecture}", *OPTIONS, *more_options)
            ]
            (status,) = self._api.nvrtcCompileProgram(program, len(options), options)
            log = self._read("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if status != self._api.nvrtcResult.NVRTC_SUCCESS:
                reason = next((line for line in log.splitlines() if "error" in line), status.name)
                raise QsampleError(f"NVRTC cannot compile this model's kernels: {reason}")
            return self._read("nvrtcGetCUBIN", program), log
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _read(self, name: str, program: Any) -> bytes:
        found = bytearray(self._call(f"{name}Size", program))
        self._call(name, program, found)
        return bytes(found)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status != self._api.nvrtcResult.NVRTC_SUCCESS:
            raise QsampleError(f"{name} failed with {status.name}")
        return results[0] if len(results) == 1 else results


def keep(path: Path, content: bytes) -> None:
    """Store something that can be made again. If the cache cannot be written, the next start is only slower."""
    with suppress(OSError, QsampleError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged_file(path) as partial:
            partial.write_bytes(content)

"""A stand-in for `cuda.bindings.nvrtc`, which compiles the same text for the emulator. Each kernel is compiled once."""

import enum
import json
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from qsample.user_cache import key_of

HERE = Path(__file__).parent
COMPILER = [
    "g++",
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-Wno-unknown-pragmas",
    "-Wno-missing-field-initializers",
]
COMPILER += ["-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions", "-fcf-protection=none"]
COMPILER += ["-mfma", "-mf16c", "-mpopcnt"] if platform.machine() == "x86_64" else []
SANITIZERS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]  # a GPU faults on a misaligned access
SANITIZERS += ["-fno-sanitize-address-use-after-scope"]  # which would take a fifth of the time to compile
_KERNEL = re.compile(r"^struct .*?^KERNEL\((\w+), (\d+), (\d+)\).*?^}\n", re.DOTALL | re.MULTILINE)


class nvrtcResult(enum.IntEnum):
    NVRTC_SUCCESS = 0
    NVRTC_ERROR_COMPILATION = 6


OK = nvrtcResult.NVRTC_SUCCESS


class Nvrtc:
    nvrtcResult = nvrtcResult

    def __init__(self, folder):
        self._folder = folder

    def nvrtcVersion(self):
        return OK, 13, -1  # which no real one has, so that the two share no entry of the cache

    def nvrtcGetSupportedArchs(self):
        return OK, [75, 80, 89, 90]

    def nvrtcCreateProgram(self, source, name, count, headers, names):
        assert len(headers) == count
        named = {name.decode(): text for name, text in zip(names, headers, strict=True)}
        named |= {name: (HERE / name).read_bytes() for name in ("hardware.cuh", "threads.h")}
        return OK, SimpleNamespace(source=source.decode(), headers=named, log=b"", binary=b"")

    def nvrtcCompileProgram(self, program, count, options):
        """The binary lists each kernel's library, threads and count of arguments."""
        folder, kernels = self._folder / key_of(program.headers), list(_KERNEL.finditer(program.source))
        folder.mkdir(exist_ok=True)
        if new := [kernel for kernel in kernels if not (folder / kernel[1]).exists()]:
            own = Path(tempfile.mkdtemp(dir=folder))
            source = program.source[: kernels[0].start()] + "".join(kernel[0] for kernel in new)
            for name, text in (program.headers | {"program.cpp": source.encode()}).items():
                (own / name).write_bytes(text)
            command = [*COMPILER, *SANITIZERS, "-O1", "-shared", "-fPIC", "-nostdlib", "program.cpp"]
            done = subprocess.run([*command, "-o", "kernels.so"], cwd=own, capture_output=True)
            program.log = done.stderr
            if done.returncode:
                print(done.stderr.decode())
                return (nvrtcResult.NVRTC_ERROR_COMPILATION,)
            for kernel in new:
                (own / kernel[1]).symlink_to(own / "kernels.so")
                (own / kernel[1]).replace(folder / kernel[1])
        listed = {each[1]: (str((folder / each[1]).resolve()), int(each[2]), int(each[3])) for each in kernels}
        program.binary = json.dumps(listed).encode()
        return (OK,)

    def nvrtcGetProgramLogSize(self, program):
        return OK, len(program.log)

    def nvrtcGetProgramLog(self, program, log):
        log[:] = program.log
        return (OK,)

    def nvrtcGetCUBINSize(self, program):
        return OK, len(program.binary)

    def nvrtcGetCUBIN(self, program, binary):
        binary[:] = program.binary
        return (OK,)

    def nvrtcDestroyProgram(self, program):
        return (OK,)

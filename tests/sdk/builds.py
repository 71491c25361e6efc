"""Builds of the C library's project, with the tests' own programs. Each is made when a test first needs it."""

import os
import subprocess
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import onnxruntime
from filelock import FileLock

from qsample import kernels
from qsample.sdk import c_project
from qsample.sdk.writing import write_project
from tests.examples.cases import ROOT, program, require

PROGRAMS = Path(__file__).with_name("programs")
HEADERS = [ROOT / ".ci/build/onnxruntime/include/onnxruntime/core/session", Path("/usr/include/onnxruntime")]
QUICK_TO_COMPILE = "-Og -g1 -DXXH_NO_INLINE_HINTS=1"  # xxHash 0.8.1 does not compile at this level with its hints
SOURCES = ROOT / ".ci/build/sources"  # the dependencies' releases
SANITIZERS = {"address": "-fsanitize=address,undefined -fno-sanitize-recover=all", "thread": "-fsanitize=thread"}


def onnxruntime_headers():
    return require([path for path in HEADERS if (path / "onnxruntime_c_api.h").exists()], "onnxruntime_c_api.h")[0]


def onnxruntime_options(folder):
    """For the library inside the onnxruntime wheel."""
    (library,) = (Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*")
    link = folder / "libonnxruntime.so.1"  # the name that the loader looks for
    with suppress(FileExistsError):
        link.symlink_to(library)
    return {
        "QSAMPLE_WITH_ONNXRUNTIME": "ON",
        "QSAMPLE_ONNXRUNTIME_INCLUDE": onnxruntime_headers(),
        "QSAMPLE_ONNXRUNTIME_LIBRARY": link,
    }


def cmake(*arguments):
    """With ccache, so that builds with the same flags compile the kernels only once."""
    environment = os.environ | {"CMAKE_C_COMPILER_LAUNCHER": program("ccache"), "QSAMPLE_STRICT_BUILD": "1"}
    result = subprocess.run([program("cmake"), *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]


def sources_options():
    """In place of the downloads."""
    folders = require([path for path in SOURCES.glob("*-*") if path.is_dir()], "the source of cJSON")
    return {f"FETCHCONTENT_SOURCE_DIR_{path.name.split('-')[0].upper()}": path for path in folders}


class Build:
    """The tests' programs and the project's own, which tests/sdk/programs takes in with `add_subdirectory`."""

    def __init__(self, project, kind, options, emulator=(), suffix=""):
        self.project, self.folder = project, project.with_name(f"build-{kind}")
        self._emulator, self._suffix = emulator, suffix
        self._lock, self._made = FileLock(f"{self.folder}.lock"), set()
        self._options = {"QSAMPLE_PROJECT": project, **options}

    def make(self, target):
        """Bring one of CMake's targets up to date."""
        with self._lock:
            if not self._made:
                settings = [f"-D{name}={value}" for name, value in self._options.items()]
                cmake("-S", PROGRAMS, "-B", self.folder, "-G", "Ninja", *settings)
            if target not in self._made:
                cmake("--build", self.folder, "--target", target)
            self._made.add(target)

    def command(self, name):
        """The arguments that start `qsample-run`, `qsample-chat`, or the program of tests/sdk/programs/`name`.c."""
        self.make(name)
        return [*self._emulator, str(self.folder / name) + self._suffix]

    def run(self, name, *arguments, input=None, **more):
        """Output is text, unless `input` is bytes. `more` goes to `subprocess.run`."""
        settings = {"capture_output": True, "timeout": 300, "encoding": None if isinstance(input, bytes) else "utf-8"}
        return subprocess.run([*self.command(name), *map(str, arguments)], input=input, **settings | more)


class ReleaseBuild(Build):
    """The project's own programs come from the two commands that a user gives."""

    def __init__(self, project):
        super().__init__(project, "release", {"CMAKE_BUILD_TYPE": "Release"})
        with self._lock:
            cmake("-S", project, "-B", project / "build")
            cmake("--build", project / "build")

    def command(self, name):
        return [str(self.project / "build" / name)] if name.startswith("qsample-") else super().command(name)


def written_project(shared):
    project = shared / "sdk-c" / "project"
    with FileLock(shared / "sdk-c.lock"):
        write_project(project, c_project.files())
    return project


def sanitized(project, kind):
    options = {"CMAKE_BUILD_TYPE": "Sanitized", "CMAKE_C_FLAGS": f"{QUICK_TO_COMPILE} {SANITIZERS[kind]}"}
    fastest, too_new = kernels.instruction_set(), {"avx2": "avx512;avx512bw", "avx512bw": "avx512"}
    options["ABSENT_INSTRUCTION_SETS"] = too_new.get(fastest, "")
    if kind == "address":
        options |= onnxruntime_options(project.parent)
        options |= {"WITH_KERNELS_LIBRARY": "ON", "FASTEST_INSTRUCTION_SET": fastest}
    return Build(project, kind, options)


def for_arm(project):
    options = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_C_COMPILER": program("aarch64-linux-gnu-gcc")}
    options |= {"CMAKE_BUILD_TYPE": "Release", "WITH_KERNELS_LIBRARY": "ON"}
    emulator = [program("qemu-aarch64"), "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"]
    return Build(project, "arm", options | sources_options(), emulator)


def for_windows(project):
    options = {"CMAKE_SYSTEM_NAME": "Windows", "CMAKE_C_COMPILER": program("x86_64-w64-mingw32-gcc")}
    options |= {"CMAKE_BUILD_TYPE": "Quick", "CMAKE_C_FLAGS": "-Og -DXXH_NO_INLINE_HINTS=1"}
    settings = [f"WINEPREFIX={project.with_name('wine')}", "WINEDEBUG=-all", "WINEDLLOVERRIDES=mscoree,mshtml="]
    return Build(
        project, "windows", options | sources_options(), ["env", "LC_ALL=C.UTF-8", *settings, program("wine")], ".exe"
    )


def for_macos(project):
    zig = Path(require(find_spec("ziglang"), "ziglang").origin).with_name("zig")
    options = {"CMAKE_TOOLCHAIN_FILE": project / "cmake/zig.cmake", "ZIG": zig, "ZIG_TARGET": "aarch64-macos"}
    options |= {"CMAKE_BUILD_TYPE": "Quick", "CMAKE_C_FLAGS": "-O0 -g0 -fno-sanitize=undefined"}
    return Build(project, "macos", options | sources_options())


def build(shared, kind):
    project = written_project(shared)
    if kind in SANITIZERS:
        return sanitized(project, kind)
    if kind == "onnxruntime":
        return Build(project, kind, {"CMAKE_BUILD_TYPE": "Release", **onnxruntime_options(project.parent)})
    return {"release": ReleaseBuild, "arm": for_arm, "windows": for_windows, "macos": for_macos}[kind](project)

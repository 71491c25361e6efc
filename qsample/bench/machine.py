"""Describe and measure the machine that the benchmark runs on."""

import os
import platform
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

PACKAGES = (
    *("qsample", "onnxruntime", "onnxruntime-genai", "llama-cpp-python", "transformers", "torch", "numpy"),
    *("onnxruntime-gpu", "onnxruntime-genai-cuda", "tensorrt", "tensorrt-rtx", "cuda-bindings", "nvidia-cuda-nvrtc"),
    *("openvino", "onnxruntime-ep-webgpu", "onnxruntime-qnn"),
)
PROBE_BYTES = 1 << 29  # more than a processor's caches hold


def hardware() -> dict[str, object]:
    return {
        "processor": read_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "memory GiB": round(psutil.virtual_memory().total / 2**30),
        "system": platform.platform(),
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def bandwidth(threads: int) -> float:
    """Bytes a second that these threads read from memory, at the best of several passes."""
    parts = np.array_split(np.ones(PROBE_BYTES // 4, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return PROBE_BYTES / min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=8))


def peak_mebibytes() -> float:
    # On Linux, getrusage would count the peak of the process that started this one.
    if kibibytes := read_field("/proc/self/status", "VmHWM"):
        return int(kibibytes.split()[0]) / 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


def read_field(path: str, name: str) -> str | None:
    """The value in a system file's line `name: value`, if there is such a file and line."""
    with suppress(OSError):
        for line in Path(path).read_text().splitlines():
            if line.startswith(name):
                return line.partition(":")[2].strip()
    return None

"""What the tests of `pytest -m gpu` need: an NVIDIA GPU, and each back end's libraries."""

import ctypes
import sys
from ctypes.util import find_library
from importlib.util import find_spec

import pytest
import torch

from qsample.backends.onnxruntime import installs


def has_gpu():
    """Asks the driver itself, so that neither a missing package nor a fault of ours can skip these tests."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="no NVIDIA GPU")]

# Whether each library is there. One that is there and does not work fails its tests.
_IS_INSTALLED = {
    "cuda-bindings": lambda: find_spec("cuda") and find_spec("cuda.bindings"),
    "nvidia-cuda-nvrtc": lambda: installs.version("nvidia-cuda-nvrtc"),
    "onnxruntime-ep-webgpu": lambda: find_spec("onnxruntime_ep_webgpu"),
    "onnxruntime-gpu": lambda: installs.version("onnxruntime-gpu"),
    "tensorrt": lambda: find_spec("tensorrt") or find_library("nvinfer"),
    "tensorrt or tensorrt-rtx": lambda: find_spec("tensorrt") or find_spec("tensorrt_rtx"),
    "torch built for CUDA": lambda: torch.version.cuda,
}
_LIBRARIES = {
    "native-cuda": ("cuda-bindings", "nvidia-cuda-nvrtc"),
    "onnxruntime-cuda": ("cuda-bindings", "onnxruntime-gpu"),
    "onnxruntime-tensorrt": ("cuda-bindings", "onnxruntime-gpu", "tensorrt"),
    "tensorrt": ("cuda-bindings", "tensorrt or tensorrt-rtx"),
    "torch-cuda": ("torch built for CUDA",),
    "webgpu": ("onnxruntime-ep-webgpu",),
}


def absent_libraries(backend):
    return [library for library in _LIBRARIES[backend] if not _IS_INSTALLED[library]()]


def require(backend):
    """Skip the calling test if a library that `backend` needs is absent, and name that library."""
    if absent := absent_libraries(backend):
        pytest.skip(f"the {backend} back end needs what is not installed: {', '.join(absent)}")

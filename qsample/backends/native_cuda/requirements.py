"""What the back end needs of a machine and of a bundle, and the reason when either lacks it."""

import ctypes
import sys

from qsample import kernels
from qsample.backends.cuda.driver import Driver
from qsample.backends.native_cuda.compiler import Compiler
from qsample.bundle import Bundle
from qsample.errors import QsampleError
from qsample.options import NATIVE

LEAST_CAPABILITY = (8, 0)
ON_THE_CPU = "running on the CPU, and not on the GPU"


def has_a_gpu() -> bool:
    """Whether there is an NVIDIA GPU, even if the packages that would drive it are missing."""
    if not has_a_driver():  # which is far quicker to find out than importing those packages is
        return False
    try:
        Driver()
    except QsampleError as error:
        return error.code == "forked" or isinstance(error.__cause__, ImportError)
    return True


def has_a_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def check_bundle(bundle: Bundle) -> None:
    manifest = bundle.manifest
    if manifest.program is None and not (manifest.kind == "sampler" and NATIVE in manifest.graphs):
        why = manifest.unfused or "A whole text model's default export has one, unless it has --quantize fp8"
        raise QsampleError(f"native-cuda runs a program, and {bundle.path} has none. {why}.", field="backend")
    if manifest.processing.own:
        raise QsampleError(
            f"native-cuda cannot run the processor {manifest.processing.own[0]}. native and onnxruntime can, and on a "
            "GPU so can tensorrt, onnxruntime-cuda and webgpu, given a bundle with their --target.",
            field="backend",
        )


def compiler_for(driver: Driver) -> Compiler:
    """The compiler for the first GPU, if the kernels can run there."""
    gpu = driver.gpu()
    if gpu.capability < LEAST_CAPABILITY:
        raise QsampleError(f"native-cuda needs compute capability 8.0 or more, and this is {gpu}", field="backend")
    compiler, supported = Compiler(gpu.capability), driver("cuDriverGetVersion") // 1000
    if supported < compiler.version[0]:
        message = f"NVRTC is of CUDA {compiler.version[0]}, and the NVIDIA driver runs only CUDA {supported}"
        raise QsampleError(f"{message}. Upgrade the driver.", field="backend")
    if kernels.library() is None:
        raise QsampleError(f"native-cuda checks itself against the CPU, but {kernels.NOT_BUILT}", field="backend")
    return compiler

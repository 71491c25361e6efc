"""The command `qsample env`, which describes the installation and the machine."""

import importlib.util
import os
import platform
import subprocess
import sys

import click

from qsample import __version__
from qsample.errors import first_line

PACKAGES = (
    "numpy onnx onnx-ir onnxscript onnxruntime onnxruntime-gpu openvino tensorrt tensorrt-rtx cuda-bindings "
    "nvidia-cuda-nvrtc torch transformers tokenizers"
)
# For each line's title: the module that must be installed, and the code that prints the line.
PROBES = {
    "native kernels": ("qsample", "import qsample.kernels as k; print(k.instruction_set(), k.library(), sep=', ')"),
    "ONNX Runtime providers": ("onnxruntime", "import onnxruntime as o; print(', '.join(o.get_available_providers()))"),
    "OpenVINO devices": ("openvino", "import openvino as o; print(', '.join(o.Core().available_devices))"),
    "torch CUDA": (
        "torch",
        "import torch as t; v = t.version.cuda; "
        "print(f'{v}, devices: {t.cuda.device_count()}' if v else 'not in this build')",
    ),
    "NVIDIA GPUs": (
        "qsample",
        "from qsample.backends.cuda.driver import Driver; d = Driver(); v = d('cuDriverGetVersion'); "
        "print(*(f'{g}, {g.memory / 2**30:.1f} GiB' for g in map(d.gpu, range(d('cuDeviceGetCount')))), "
        "f'driver for CUDA {v // 1000}.{v % 1000 // 10}', sep='; ')",
    ),
}
VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_TF32_OVERRIDE", "OMP_NUM_THREADS", "QSAMPLE_ISA")
TIMEOUT = 60
# Importing openvino brings in its model converter, which reports usage. It does without if that import fails.
_PRELUDE = "import sys; sys.modules['openvino.tools.ovc'] = None; sys.excepthook = lambda k, e, _: print(str(e) or k)\n"


@click.command()
def env() -> None:
    """Print versions, providers and devices, for a bug report."""
    from qsample.backends.onnxruntime import installs

    _line("qsample", __version__)
    _line("Python", f"{platform.python_version()} ({platform.python_implementation()})")
    _line("platform", f"{platform.platform()}, {os.cpu_count()} CPUs")
    for name in PACKAGES.split():
        _line(name, installs.version(name) or "not installed")
    for title, (module, code) in PROBES.items():
        _line(title, _probe(module, code))
    for name in VARIABLES:
        if name in os.environ:
            _line(name, os.environ[name])
    if problem := installs.overlap():
        _line("problem", problem)


def _line(title: str, value: str) -> None:
    click.echo(f"{title:<24}{value}")


def _probe(module: str, code: str) -> str:
    """Run `code` in a child process and return what it prints. In a broken install, an import may crash or hang."""
    try:
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed"
        command = [sys.executable, "-P", "-c", _PRELUDE + code]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        return f"no answer in {TIMEOUT} s"
    except (ImportError, OSError, ValueError) as error:
        return f"unavailable: {first_line(error)}"
    answer = " ".join(child.stdout.split())
    if child.returncode:
        return f"unavailable: {answer or f'it crashed with status {child.returncode}'}"
    return answer or "none"

import re
import sys
from pathlib import Path

import onnxruntime
import pytest
from click.testing import CliRunner

import qsample
from qsample.backends.onnxruntime import installs
from qsample.cli import env as module

QUICK = ("ONNX Runtime providers", "NVIDIA GPUs")


def report(monkeypatch, probes):
    monkeypatch.setattr(module, "PROBES", probes)
    result = CliRunner().invoke(module.env, catch_exceptions=False)
    assert result.exit_code == 0
    assert "Traceback" not in result.output
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in result.output.splitlines())


def test_it_gives_versions_providers_and_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    lines = report(monkeypatch, {title: module.PROBES[title] for title in QUICK})
    assert lines["qsample"] == qsample.__version__
    assert onnxruntime.__version__ in (lines["onnxruntime"], lines["onnxruntime-gpu"])
    assert "CPUExecutionProvider" in lines["ONNX Runtime providers"]
    reason = "cuda-bindings is needed" if lines["cuda-bindings"] == "not installed" else "no NVIDIA GPU is usable"
    assert lines["NVIDIA GPUs"].startswith(f"unavailable: {reason}")
    assert lines["CUDA_VISIBLE_DEVICES"] == "-1"
    assert "problem" not in lines


def test_the_gpu_probe_describes_each_gpu(monkeypatch):
    stand_in = (
        "from tests.backends import fake_cuda as f; sys.modules['cuda.bindings.driver'] = f.Driver(f.Gpu()); "
        + module.PROBES["NVIDIA GPUs"][1]
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    lines = report(monkeypatch, {"GPUs": ("qsample", stand_in)})
    assert lines["GPUs"] == "Stand-in GPU (compute capability 8.9), 1.0 GiB; driver for CUDA 13.1"


def test_an_absent_torch_is_not_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(module, "subprocess", None)
    assert report(monkeypatch, {"torch CUDA": module.PROBES["torch CUDA"]})["torch CUDA"] == "torch is not installed"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("raise ImportError('libcudnn.so.9:\\nnot found')", "unavailable: libcudnn.so.9: not found"),
        ("import os; os._exit(139)", "unavailable: it crashed with status 139"),
        ("import time; time.sleep(60)", "no answer in 2 s"),
    ],
    ids=["raises", "crashes", "hangs"],
)
def test_a_broken_library_is_one_line(monkeypatch, code, expected):
    monkeypatch.setattr(module, "TIMEOUT", 2)
    assert report(monkeypatch, {"library": ("os", code)})["library"] == expected


def test_it_reports_two_onnx_runtimes(monkeypatch):
    monkeypatch.setattr(installs, "version", {"onnxruntime": "1.32.0", "onnxruntime-gpu": "1.31.0"}.get)
    lines = report(monkeypatch, {})
    assert lines["problem"].startswith("onnxruntime 1.32.0 and onnxruntime-gpu 1.31.0 are installed over each other")
    assert lines["torch"] == "not installed"

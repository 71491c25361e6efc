"""Put the stand-ins for a GPU in place of the real libraries."""

import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import onnxruntime as ort
import pytest

from qsample.backends.cuda.driver import Driver
from qsample.backends.native_cuda import requirements
from qsample.backends.onnxruntime import installs
from qsample.backends.runner import read_by_scorer
from qsample.backends.tensorrt import plan
from qsample.backends.tensorrt.plan_profiles import profiles
from qsample.bundle import Bundle
from tests.backends import fake_cuda, fake_runtimes

STAND_IN_BACKENDS = ["tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt"]


class Machine(fake_cuda.Gpu):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.broken_providers = folder, []
        self.providers = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]

    def compiled(self, source, max_slots=16):
        """A copy of the bundle at `source`, with a plan for the stand-in TensorRT."""
        bundle = Bundle(shutil.copytree(source, Path(tempfile.mkdtemp(dir=self.folder)) / "bundle"))
        plan.compile_bundle(bundle, max_slots=max_slots)
        return bundle.path


def build_plan(trt, bundle, name, target, slots, *_):
    """Stands in for the process that builds a plan."""
    graphs = plan.source_graphs(trt, bundle)
    exposed = [port.name for port in read_by_scorer(graphs) if name == graphs["step"].name]
    fake_runtimes.write_plan(target, bundle.graph(name), profiles(bundle.manifest, slots, name), exposed)


@contextmanager
def stand_in_gpu(library="tensorrt"):
    """Inside, `STAND_IN_BACKENDS` work with no GPU, on bundles from `.compiled(path)`. The others work as before."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder)

        def session(source, options=None, providers=None, **settings):
            if not any(isinstance(provider, tuple) for provider in providers or ()):
                return fake_runtimes.CpuSession(source, options, providers, **settings)
            assert settings == {"enable_fallback": False}
            return fake_runtimes.InferenceSession(machine, source, options, providers)

        patch.setitem(sys.modules, "cuda.bindings.driver", fake_cuda.Driver(machine))
        patch.setattr(requirements, "has_a_driver", lambda: False)  # so that `auto` passes over native-cuda
        patch.setattr(Driver, "started_by", None)
        patch.setitem(sys.modules, "tensorrt", None)
        patch.setitem(sys.modules, library, fake_runtimes.tensorrt(machine, library))
        patch.setattr(plan, "_run_builder", build_plan)
        patch.setattr(ort, "InferenceSession", session)
        patch.setattr(ort, "get_available_providers", lambda: machine.providers)
        patch.setattr(ort, "preload_dlls", lambda: None)
        patch.setattr(installs, "version", {"onnxruntime-gpu": ort.__version__}.get)
        yield machine

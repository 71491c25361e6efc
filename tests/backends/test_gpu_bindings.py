"""The calls that the GPU back ends make of the stand-ins, held against the vendors' real libraries.

The builder needs no such test, since other tests run it on the real TensorRT-RTX.
"""

import enum
import gc
import importlib
import inspect
import re
import sys

import onnxruntime as ort
import pytest

from qsample.backends.cuda import driver as cuda
from qsample.backends.tensorrt import plan
from tests.backends import fake_cuda, fake_runtimes, workload
from tests.backends.stand_ins import stand_in_gpu

pytestmark = pytest.mark.tensorrt
CLASSES = ("IRuntimeCache", "IRuntimeConfig", "IExecutionContext", "ICudaEngine", "Runtime")


class Checked:
    """A stand-in for part of TensorRT, through which a caller can use only what its real counterpart has."""

    def __init__(self, stand_in, real, trt, used):
        vars(self).update(_stand_in=stand_in, _real=real, _trt=trt, _used=used)

    def __setattr__(self, name, value):
        assert getattr(self._real, name).fset is not None
        self._used.add(name)
        setattr(self._stand_in, name, value)

    def __getattr__(self, name):
        found = getattr(self._stand_in, name)
        if name.startswith("__"):
            return found
        self._used.add(name)
        real = getattr(self._real, name)
        if isinstance(found, enum.EnumType):
            return Checked(found, real, self._trt, self._used)
        return Checked(found, real, self._trt, self._used).call if inspect.isroutine(found) else found

    def call(self, *arguments):
        """pybind11 lists a function's overloads in its docstring, and one must take this many arguments."""
        function = self._real.__init__ if isinstance(self._real, type) else self._real
        overloads = re.findall(r"\(self: (.*)\) -> ", function.__doc__)
        counts = [(len(re.findall(r", \w+: ", text)), text.count(" = ")) for text in overloads]
        assert any(most - optional <= len(arguments) <= most for most, optional in counts), function.__doc__
        result = self._stand_in(*(each._stand_in if isinstance(each, Checked) else each for each in arguments))
        name = type(result).__name__
        return Checked(result, getattr(self._trt, name), self._trt, self._used) if name in CLASSES else result


@pytest.fixture
def driver():
    return importlib.import_module("cuda.bindings.driver")


@pytest.fixture
def flat(sampler_bundle):
    return sampler_bundle(773, no_control_flow=True)


def public(cls):
    return {name for name in vars(cls) if not name.startswith("_")}


def test_tensorrt_has_every_name_that_the_back_end_uses_and_takes_its_arguments(flat):
    trt, used = plan.import_tensorrt(), set()
    for library in {"tensorrt", trt.__name__}:  # TensorRT-RTX has all that the back end uses of TensorRT
        with stand_in_gpu(library) as gpu:
            sys.modules[library] = Checked(sys.modules[library], trt, trt, used)
            folder = gpu.compiled(flat)
            for _ in range(2):  # the second start reads the cache of kernels that the first has saved
                workload.sample(folder, "tensorrt")
                gc.collect()
    assert {"execute_async_v3", "get_aliased_input_tensor", "USER_MANAGED"} <= used
    if plan.is_rtx(trt):
        offered = set().union(*(public(getattr(fake_runtimes, name)) for name in CLASSES))
        assert offered <= used


def test_the_stand_ins_invent_no_name(driver):
    pairs = [(fake_cuda.Driver, driver), (fake_runtimes.ILogger, plan.import_tensorrt().ILogger)]
    pairs += [(fake_runtimes.IOBinding, ort.IOBinding), (fake_runtimes.InferenceSession, ort.InferenceSession)]
    assert [name for fake, real in pairs for name in public(fake) if not hasattr(real, name)] == []
    for name, members in vars(fake_cuda.Driver).items():
        if isinstance(members, enum.EnumType):
            assert all(getattr(getattr(driver, name), member.name) == member.value for member in members)
    for name in ("bind_input", "bind_output"):
        fake, real = (inspect.signature(getattr(cls, name)) for cls in (fake_runtimes.IOBinding, ort.IOBinding))
        assert list(fake.parameters) == list(real.parameters)


@pytest.mark.skipif(plan.has_gpu(), reason="a real driver would act on these made-up handles")
def test_the_real_bindings_take_the_arguments_of_every_driver_call(driver, flat, monkeypatch):
    """cuda-bindings converts its arguments first, and only then finds that there is no driver."""
    calls, call = {}, cuda.Driver.__call__

    def record(self, name, *arguments):
        calls[name] = arguments
        return call(self, name, *arguments)

    with stand_in_gpu() as gpu, monkeypatch.context() as patch:
        patch.setattr(cuda.Driver, "__call__", record)
        workload.sample(gpu.compiled(flat), "tensorrt")
        gc.collect()  # which frees everything
    only_for_qsample_env = {"cuDriverGetVersion"}
    assert set(calls) == {name for name in public(fake_cuda.Driver) if name.startswith("cu")} - only_for_qsample_env

    def real(name, value):
        if isinstance(value, fake_cuda.Stream):
            return driver.CUstream(1)
        if isinstance(value, list):
            return driver.CUgraph(1) if name in ("cuGraphInstantiate", "cuGraphDestroy") else driver.CUgraphExec(1)
        if hasattr(value, "name"):
            return getattr(getattr(driver, type(value).__name__), value.name)
        return driver.CUcontext(1) if value == "primary" else value

    for name, arguments in calls.items():
        try:
            status = getattr(driver, name)(*(real(name, value) for value in arguments))[0]
        except RuntimeError:
            continue
        assert status != driver.CUresult.CUDA_SUCCESS or name == "cuInit"

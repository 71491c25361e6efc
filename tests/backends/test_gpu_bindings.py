"""The GPU code against the vendors' real libraries, as far as they go without a GPU."""

import ast
import functools
import importlib
import inspect
import json
import re
import shutil
from pathlib import Path

import onnxruntime as ort
import pytest

from qsample import LogitsSampler, QsampleError, backends
from qsample.backends.cuda import driver as cuda
from qsample.backends.tensorrt import plan
from qsample.bundle import Bundle
from tests.backends import fake_cuda, fake_runtimes, workload
from tests.backends.stand_ins import stand_in_gpu

SOURCES = {path.name: path.read_text() for path in Path(backends.__file__).parent.glob("*.py")}
pytestmark = pytest.mark.tensorrt
RTX_ONLY = {"CudaGraphStrategy", "cuda_graph_strategy", "EngineValidity", "engine_header_size", "get_engine_validity"}
RTX_ONLY |= {"create_runtime_cache", "set_runtime_cache", "IRuntimeCache", "CausalMaskKind", "add_attention_v2"}
RTX_ONLY |= {"ComputeCapability", "num_compute_capabilities", "set_compute_capability"}
# What the source calls each TensorRT object.
CLASSES = {
    "builder": ["Builder"],
    "network": ["INetworkDefinition"],
    "parser": ["OnnxParser"],
    "profile": ["IOptimizationProfile"],
    "config": ["IBuilderConfig", "IRuntimeConfig"],
    "runtime": ["Runtime"],
    "kernels": ["IRuntimeCache"],
    "engine": ["ICudaEngine"],
    "context": ["IExecutionContext"],
}
without_gpu = pytest.mark.skipif(plan.has_gpu(), reason="this is about a machine with no GPU")


@pytest.fixture
def trt():
    return plan.import_tensorrt()


@pytest.fixture
def driver():
    return importlib.import_module("cuda.bindings.driver")


def exists(root, dotted):
    return functools.reduce(lambda owner, name: getattr(owner, name, None), dotted.split("."), root) is not None


def public(cls):
    return [name for name in vars(cls) if not name.startswith("_")]


def test_every_tensorrt_name_in_the_source_exists(trt):
    used = set()
    for name in ("tensorrt.py", "plan.py", "plan_builder.py", "plan_attention.py"):
        for node in ast.walk(ast.parse(SOURCES[name])):
            if not isinstance(node, ast.Attribute):
                continue
            text = ast.unparse(node)
            if match := re.fullmatch(r"(?:self\.|backend\.)?trt\.([\w.]+)", text):
                used.add((match[1],))
            elif match := re.fullmatch(rf"(?:self\.|backend\.)?({'|'.join(CLASSES)})\.(\w+)", text):
                used.add(tuple(f"{cls}.{match[2]}" for cls in CLASSES[match[1]]))
    used -= {("IExecutionContext.run",), ("IExecutionContext.enqueue",)}  # methods of our own wrapper
    assert {("IExecutionContext.execute_async_v3",), ("ICudaEngine.get_aliased_input_tensor",)} <= used
    if not plan.is_rtx(trt):
        used = {names for names in used if not RTX_ONLY & set(names[0].split("."))}
    assert [names for names in used if not any(exists(trt, name) for name in names)] == []


def test_every_driver_name_in_the_source_exists(driver):
    source = SOURCES["cuda.py"]
    calls, constants = set(re.findall(r'"(cu[A-Z]\w+)"', source)), set(re.findall(r"\bCU(?:DA)?_\w+", source))
    enums = [getattr(driver, name) for name in set(re.findall(r"api\.(CU\w+)", source))]
    assert {"cuInit", "cuGraphLaunch"} <= calls
    assert [name for name in calls if not hasattr(driver, name)] == []
    assert [name for name in constants if not any(hasattr(enum, name) for enum in enums)] == []


def test_the_stand_ins_invent_no_name(trt, driver):
    pairs = [(fake_cuda.Driver, driver), (fake_runtimes.IOBinding, ort.IOBinding)]
    pairs += [(fake_runtimes.InferenceSession, ort.InferenceSession)]
    for name in ("ILogger", "IRuntimeConfig", "IExecutionContext", "ICudaEngine", "Runtime"):
        pairs.append((getattr(fake_runtimes, name), getattr(trt, name)))
    if plan.is_rtx(trt):
        pairs.append((fake_runtimes.IRuntimeCache, trt.IRuntimeCache))
    invented = {name for fake, real in pairs for name in public(fake) if not hasattr(real, name)}
    assert invented <= (set() if plan.is_rtx(trt) else RTX_ONLY)
    for name in ("bind_input", "bind_output"):
        fake, real = (inspect.signature(getattr(cls, name)) for cls in (fake_runtimes.IOBinding, ort.IOBinding))
        assert list(fake.parameters) == list(real.parameters)


@without_gpu
def test_the_real_bindings_take_the_arguments_of_every_driver_call(driver, sampler_bundle, monkeypatch):
    """cuda-bindings converts its arguments first, and only then finds that there is no driver."""
    calls, call = {}, cuda.Driver.__call__

    def record(self, name, *arguments):
        calls[name] = arguments
        return call(self, name, *arguments)

    with stand_in_gpu() as gpu, monkeypatch.context() as patch:
        patch.setattr(cuda.Driver, "__call__", record)
        workload.sample(gpu.compiled(sampler_bundle(773, no_control_flow=True)), "tensorrt")
    assert {"cuGraphLaunch", "cuMemcpyDtoDAsync"} <= set(calls)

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


@without_gpu
def test_a_real_plan_of_static_shapes_is_recorded_and_left_alone_without_a_gpu(trt, sampler_bundle, tmp_path):
    source = sampler_bundle(773, no_control_flow=True, batch_size=workload.SLOTS, prefill_length=2)
    bundle = Bundle(shutil.copytree(source, tmp_path / "bundle"))
    plan.compile_bundle(bundle)
    record = json.loads((bundle.path / plan.PLAN_RECORD).read_text())
    assert (record["library"], record["gpu"]) == (f"tensorrt_rtx {trt.__version__}", plan.ANY_GPU)
    assert record["max_slots"] == workload.SLOTS
    assert plan.read_plan(bundle, record) == (bundle.path / plan.PLAN).read_bytes()
    assert backends.resolve("auto", bundle) == "onnxruntime"  # a static bundle has only the portable graph
    with pytest.raises(QsampleError, match="no NVIDIA GPU is usable"):
        LogitsSampler(bundle.path, backend="tensorrt")

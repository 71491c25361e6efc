"""What the back end asks of the driver, and what it says when the machine cannot give it."""

import gc
import importlib
import os
import sys
import warnings
from collections import Counter

import pytest
from fastapi.testclient import TestClient

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams
from qsample.backends import resolve
from qsample.backends.cuda.driver import Driver
from qsample.backends.native_cuda import compiler, gpu
from qsample.bundle import Bundle
from tests.gpu import has_gpu
from tests.native.test_pages import Driver as Stepper
from tests.native.test_pages import ids
from tests.native_cuda import emulator as emulation
from tests.native_cuda.bundles import edited

pytestmark = pytest.mark.emulator
CUDA = "native-cuda"
SEEDED = SamplingParams(seed=0, max_tokens=6, ignore_eos=True, logprobs=2)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QSAMPLE_CACHE", str(tmp_path / "cache"))


def backend_of(llm):
    return type(llm._runner.worker.engine.batch.backend).__name__


@pytest.mark.parametrize("slots", [1, 16])
def test_a_decode_step_is_one_upload_one_launch_and_one_download_and_is_queued_ahead(emulator, bundle, slots):
    stepper = Stepper(LLM(bundle("llama"), backend=CUDA, slots=slots)._runner)
    stepper.step(stepper.runner.jobs([5], SamplingParams(n=slots, max_tokens=9, ignore_eos=True, top_k=9)))
    stepper.step()
    emulator.calls.clear()
    stepper.step()
    calls = [name for name, _ in emulator.calls if not name.startswith("cuCtx")]
    assert calls == ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuEventRecord", "cuEventSynchronize"]
    assert len(emulator.calls) == len(calls) + 4
    sizes = {name: arguments[2] for name, arguments in emulator.calls if "Memcpy" in name}
    assert sizes == {"cuMemcpyHtoDAsync": 36 + 32 * slots, "cuMemcpyDtoHAsync": 176 * slots}
    # The step that was waited for is the one before: this one has yet to run.
    assert all(stream.pending for stream in emulator.streams.values())


def test_requests_that_come_and_go_cause_no_capture_and_no_allocation(emulator, bundle):
    llm = LLM(bundle("llama"), backend=CUDA, slots=9)
    emulator.calls.clear()
    lengths = [1, 2, 3, 9, 20, 1, 40, 300, 5, 1, 70, 2]
    params = [SamplingParams(seed=n, max_tokens=2 + n % 5, logit_bias=dict.fromkeys(range(n), 1.0)) for n in range(12)]
    llm.generate([ids(n, length) for n, length in enumerate(lengths)], params)
    called = Counter(name for name, _ in emulator.calls)
    assert called["cuGraphLaunch"] > 5
    assert not called.keys() & {"cuStreamBeginCapture", "cuLaunchKernelEx", "cuMemAlloc", "cuModuleLoadData"}


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_kernels_overlap_only_where_the_gpu_can_and_all_is_freed(emulator, bundle, monkeypatch, capability):
    monkeypatch.setattr(gpu, "STAGING_BYTES", 4096)  # so that it is used again and again
    emulator.capability = capability
    llm = LLM(bundle("llama"), backend=CUDA, slots=2)
    params = SamplingParams(seed=0, max_tokens=6, prompt_logprobs=1)
    assert llm.generate(ids(0, 40), params) == LLM(bundle("llama"), backend="native").generate(ids(0, 40), params)
    overlaps = {bool(arguments[0].attrs) for name, arguments in emulator.calls if name == "cuLaunchKernelEx"}
    assert overlaps == {False, capability == (9, 0)}
    while thread := llm._runner.worker._thread:
        thread.join()
    del llm, thread
    gc.collect()
    assert (emulator.device, emulator.pinned, emulator.graphs, emulator.streams) == ({}, {}, {}, {})


def test_the_samplers_latest_step_can_be_repeated_with_nothing_moved(emulator, sampler_bundle):
    sampler = LogitsSampler(sampler_bundle(700), backend=CUDA)
    sampler.admit(0)
    sampler.step([[0] * 700])
    emulator.calls.clear()
    sampler._batch.backend.repeat(3)
    assert [name for name, _ in emulator.calls[1:-1]] == [*["cuGraphLaunch"] * 3, "cuStreamSynchronize"]


def test_auto_takes_it_and_the_server_runs_on_it(emulator, bundle, sampler_bundle):
    from qsample.server.app import make_app
    from qsample.server.limits import Limits

    with warnings.catch_warnings(action="error"):
        llm = LLM(bundle("llama"), slots=2)
        assert (backend_of(llm), resolve("auto", Bundle(sampler_bundle(700)))) == ("CudaProgramBackend", CUDA)
    with TestClient(make_app(llm._runner, "tiny", Limits(), None, False), base_url="http://localhost") as client:
        body = {"model": "tiny", "prompt": "Hi", "seed": 0, "max_tokens": 6, "ignore_eos": True}
        text = client.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert text == LLM(bundle("llama"), backend="native").generate("Hi", SEEDED)[0].text


def without_nvrtc(emulator, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)


def without_bindings(emulator, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)


def with_a_wrong_kernel(emulator, monkeypatch):
    """The least that a compiler could get wrong: a product and a sum that are not fused."""
    headers = compiler.headers()
    changed = headers["functions.cuh"].replace(b"fmaf(value, value, squares)", b"value * value + squares")
    assert changed != headers["functions.cuh"]
    monkeypatch.setattr(compiler, "headers", lambda: headers | {"functions.cuh": changed})


OBSTACLES = {
    "needs compute capability 8.0 or more": lambda emulator, _: setattr(emulator, "capability", (7, 5)),
    "does not know compute capability 13.0": lambda emulator, _: setattr(emulator, "capability", (13, 0)),
    "runs only CUDA 12. Upgrade": lambda _, patch: patch.setattr(
        emulation.driver.Driver, "cuDriverGetVersion", lambda _: (0, 12080)
    ),
    "NVRTC cannot be loaded .* the extra `cuda`": without_nvrtc,
    "cuda-bindings is needed": without_bindings,
    "the GPU is out of memory .* lower --slots": lambda emulator, _: setattr(emulator, "memory", 400_000),
    "forked from one that uses the GPU": lambda _, patch: patch.setattr(Driver, "started_by", os.getpid() + 1),
    "does not give the CPU's bits": with_a_wrong_kernel,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_is_an_error_by_name_and_a_notice_under_auto(emulator, bundle, monkeypatch, reason):
    with monkeypatch.context() as patch:
        OBSTACLES[reason](emulator, patch)
        with pytest.raises(QsampleError, match=reason):
            LLM(bundle("llama"), backend=CUDA, slots=1)
        with pytest.warns(UserWarning, match=f"running on the CPU, and not on the GPU: .*{reason}"):
            llm = LLM(bundle("llama"), slots=1)
    assert backend_of(llm) == "ProgramBackend"
    assert llm.generate("Hi", SEEDED)[0].finish_reason == "length"


def test_with_no_gpu_auto_says_nothing(emulator, bundle):
    emulator.present = False
    with warnings.catch_warnings(action="error"):
        assert backend_of(LLM(bundle("llama"))) == "ProgramBackend"
    with pytest.raises(QsampleError, match="no NVIDIA GPU is usable"):
        LLM(bundle("llama"), backend=CUDA)


def test_a_bundle_with_no_program_is_refused(emulator, bundle):
    with pytest.raises(QsampleError, match=r"native-cuda runs a program, and .* has none"):
        LLM(bundle("llama", quantize="fp8"), backend=CUDA)
    with pytest.warns(UserWarning, match="running on the CPU.* has none"):
        assert resolve("auto", Bundle(bundle("whisper"))) == "native"


def test_a_damaged_program_is_refused_before_the_gpu_sees_it(emulator, bundle, tmp_path):
    def change(_, program):
        next(each for each in program["operations"] if each["kind"] == "attention")["value_at"] = 4096

    with pytest.raises(QsampleError, match="room for their heads"):
        LLM(edited(bundle("llama"), tmp_path / "copy", change), backend=CUDA)
    assert not emulator.device


def test_a_second_start_neither_compiles_nor_checks_unless_the_cache_is_damaged(
    emulator, bundle, tmp_path, monkeypatch
):
    compiled, compile_ = [], compiler.Compiler.compile
    monkeypatch.setattr(compiler.Compiler, "compile", lambda *given: compiled.append(given) or compile_(*given))

    def start():
        del compiled[:], emulator.calls[:]
        LLM(bundle("llama"), backend=CUDA, slots=1)
        return len(compiled), sum(name == "cuGraphLaunch" for name, _ in emulator.calls)

    assert min(start()) > 1
    assert start() == (0, 0)
    path = next((tmp_path / "cache").glob("cuda-kernels-*"))
    path.write_bytes(path.read_bytes()[:-1])
    emulator.name = "Another GPU"
    assert start() == (1, 7)
    monkeypatch.setenv("QSAMPLE_CACHE", str(path / "not a folder"))
    assert min(start()) > 1


def test_a_lost_gpu_fails_every_request_and_says_so(emulator, bundle):
    llm = LLM(bundle("llama"), backend=CUDA, slots=2)
    emulator.process.kill()
    for _ in range(2):
        with pytest.raises(QsampleError, match=r"the GPU is lost to this process .* Start the program again"):
            llm.generate("Hi", SEEDED)


def test_a_forked_child_is_refused_its_parents_model(emulator, bundle, sampler_bundle):
    llm, sampler = LLM(bundle("llama"), backend=CUDA, slots=1), LogitsSampler(sampler_bundle(700), backend=CUDA)
    emulator.process.stdin.flush()
    if not (child := os.fork()):
        refused = 0
        for call in (lambda: llm.generate("Hi"), lambda: sampler.admit(0), lambda: LLM(bundle("llama"), backend=CUDA)):
            try:
                call()
            except BaseException as error:
                refused += "Load the model after the fork" in str(error)
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert llm.generate("Hi", SEEDED)[0].finish_reason == "length"


def test_the_pages_take_no_more_than_they_are_given(emulator, bundle):
    llm = LLM(bundle("long-gemma4"), backend=CUDA, slots=8, kv_cache_memory=1)
    pages = llm._runner.worker.engine.batch.backend._memory.pages
    assert len(pages) == 2 and 0.9 * 2**20 < sum(emulator.device[each.address] for each in pages) <= 2**20


@pytest.mark.skipif(has_gpu(), reason="a real driver would act on these made-up handles")
def test_the_real_bindings_take_the_arguments_of_every_call(shared, bundle, monkeypatch):
    """cuda-bindings converts its arguments first, and only then finds that there is no driver."""
    real = importlib.import_module("cuda.bindings.driver")
    for name in ("CUlaunchConfig", "CUlaunchAttribute", "CUlaunchAttributeID", "CUevent_flags"):
        monkeypatch.setattr(emulation.driver.Driver, name, getattr(real, name))
    with emulation.emulated_gpu(shared / "emulator") as machine:
        LLM(bundle("llama"), backend=CUDA, slots=1)
    calls = dict(machine.calls)
    handles = {"cuEventRecord": [real.CUevent(1)], "cuEventSynchronize": [real.CUevent(1)], "cuEventCreate": []}
    handles |= {"cuEventDestroy": [real.CUevent(1)], "cuModuleUnload": [real.CUmodule(1)], "cuModuleLoadData": []}
    handles |= {"cuModuleGetFunction": [real.CUmodule(1)]}
    handles["cuLaunchKernelEx"] = [calls["cuLaunchKernelEx"][0], real.CUfunction(1)]
    assert set(handles) == {name for name in vars(emulation.driver.Driver) if name.startswith(("cuE", "cuMo", "cuL"))}
    for name, first in handles.items():
        with pytest.raises(RuntimeError):
            getattr(real, name)(*first, *calls[name][len(first) :])

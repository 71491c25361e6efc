"""`qsample bench --backend`, as far as it can be tested with no GPU."""

import enum
import json
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers

from qsample import LogitsSampler, QsampleError
from qsample.backends.tensorrt import plan
from qsample.bench import contenders, gpu, harness, models, with_genai, with_qsample, workloads
from qsample.bench.backends import runnable, target_of
from qsample.bench.harness import Load
from qsample.bench.rounds import BANDWIDTH, STEP, STEP_RATE
from qsample.bench.weights import in_onnx
from qsample.bench.with_transformers import CompiledGenerator
from qsample.bundle import Bundle
from tests.backends import fake_cuda
from tests.backends.stand_ins import stand_in_gpu
from tests.bench.test_command import VOCAB, InProcess, bench, small_probe_and_no_waiting, timed_cells  # noqa: F401

CUDA_TARGET = "qsample on onnxruntime-cuda"


class H100(fake_cuda.Driver):
    """Gives the memory of an H100 SXM, whose published peak is 3.35 TB/s."""

    CUdevice_attribute = enum.IntEnum(
        "CUdevice_attribute",
        {each.name: each.value for each in fake_cuda.Driver.CUdevice_attribute}
        | {"CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE": 36, "CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH": 37},
    )
    kilohertz = 2_619_000

    def cuDeviceGetAttribute(self, attribute, device):
        memory = {36: self.kilohertz, 37: 5120}
        return (fake_cuda.OK, memory[attribute]) if attribute in memory else super().cuDeviceGetAttribute(attribute, 0)


@pytest.fixture
def machine():
    with stand_in_gpu() as machine:
        sys.modules["cuda.bindings.driver"] = H100(machine)
        yield machine


@pytest.fixture(autouse=True)
def short_and_in_this_process(monkeypatch):
    even = Load.even
    monkeypatch.setattr(Load, "even", lambda slots, *_: even(min(slots, 2), 8, 4))
    monkeypatch.setattr(harness, "Isolated", InProcess)
    monkeypatch.setattr("qsample.bench.plot.plot", lambda _, path: path.touch())
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def conditions(folder):
    return json.loads((folder / "bench.json").read_text())


def test_the_chosen_back_end_is_timed_and_named(bundle, tmp_path, monkeypatch):
    opened, llm = [], with_qsample.LLM
    monkeypatch.setattr(
        with_qsample, "LLM", lambda path, **given: opened.append(given["backend"]) or llm(path, **given)
    )
    monkeypatch.setattr(contenders, "PEERS", ())
    output, cells = timed_cells(bundle("llama"), tmp_path, "--backend", "onnxruntime", "--suite", "decode")
    assert opened == ["onnxruntime"] * 2
    assert conditions(tmp_path)["back end"] == "onnxruntime" and "GPU" not in conditions(tmp_path)
    assert output.count(STEP) == 2 and STEP in (tmp_path / "bench.md").read_text()
    for cell in cells:
        assert cell["medians"]["qsample"][STEP] == pytest.approx(1000 / cell["medians"]["qsample"][STEP_RATE])


def test_auto_finds_a_plan_and_then_the_peers_and_the_bandwidth_are_the_gpus(bundle, machine, tmp_path, monkeypatch):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27\n")
    monkeypatch.setattr(gpu, "RELEASE_FILE", tmp_path / "version")
    monkeypatch.setattr(models, "locate", lambda _, target: asked.append(target) or Bundle(bundle("llama")))
    folder, asked = machine.compiled(bundle("llama")), []
    _, (cell, _) = timed_cells(folder, tmp_path, "--backend", "auto", "--suite", "decode")
    found = conditions(tmp_path)
    assert found["back end"] == "tensorrt" and "--backend tensorrt" in found["command"]
    assert found["GPU"]["name"].startswith("Stand-in GPU") and found["GPU"]["driver"] == "580.65.06 for CUDA 13.1"
    assert found["memory bandwidth GB/s"] == pytest.approx(3350, rel=1e-3)
    assert list(cell["samples"]) == ["qsample", CUDA_TARGET] and set(asked) == {"cuda"} and machine.runs
    assert cell["absent"]["onnxruntime-genai"] == "onnxruntime-genai-cuda is not installed"
    assert cell["absent"]["transformers"].startswith("torch ")
    ours = cell["medians"]["qsample"]
    assert ours[BANDWIDTH] == pytest.approx(100 * in_onnx(folder / "model.onnx") * ours[STEP_RATE] / 3.35e12, rel=1e-3)


def test_a_bandwidth_that_the_driver_does_not_know_is_not_made_up(machine, monkeypatch):
    monkeypatch.setattr(H100, "kilohertz", 0)
    assert gpu.bandwidth() is None


@pytest.mark.parametrize(
    ("backend", "target", "peers"),
    [
        ("native-cuda", None, ["onnxruntime-genai", "transformers", CUDA_TARGET]),
        ("tensorrt", "tensorrt", ["onnxruntime-genai", "transformers", CUDA_TARGET]),
        ("onnxruntime-cuda", "cuda", ["onnxruntime-genai", "transformers"]),
        ("onnxruntime", None, ["onnxruntime-genai", "llama.cpp", "transformers"]),
        ("qnn", "npu", ["onnxruntime-genai", "llama.cpp", "transformers"]),
    ],
)
def test_each_back_end_has_its_target_and_its_peers(backend, target, peers):
    assert (target_of(backend), [peer.name for peer in contenders.peers_of(backend)]) == (target, peers)


def test_a_plan_is_compiled_once_into_a_copy_and_again_for_another_gpu(bundle, machine):
    copy = runnable(bundle("llama"), "tensorrt", 64)
    built = (copy / plan.PLAN).stat().st_mtime_ns
    assert plan.max_slots(Bundle(copy)) == 64 and not (bundle("llama") / plan.PLAN).exists()
    assert runnable(bundle("llama"), "tensorrt", 64) == runnable(copy, "tensorrt", 1) == copy
    assert (copy / plan.PLAN).stat().st_mtime_ns == built
    machine.name = "Another GPU"
    assert "Another GPU" in (runnable(bundle("llama"), "tensorrt", 64) / plan.PLAN_RECORD).read_text()


def test_what_cannot_be_timed_is_refused_in_a_sentence(bundle, machine):
    result = bench("--model", bundle("llama"), "--backend", "tensorrt", "--suite", "host")
    assert result.exit_code and "the host suite does not apply to the tensorrt back end" in result.output
    machine.present = False
    result = bench("--model", bundle("llama"), "--backend", "tensorrt")
    assert result.exit_code and "no NVIDIA GPU is usable" in result.output


def test_on_native_cuda_only_the_samplers_repeated_kernels_are_timed(sampler_bundle, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def sampler_with_a_slow_upload(folder, backend, **settings):
        sampler = LogitsSampler(folder, backend="onnxruntime", **settings)
        sampler.step = lambda _: setattr(clock, "now", clock.now + 1)
        sampler._batch.backend.repeat = lambda times: setattr(clock, "now", clock.now + times * 2e-5)
        return sampler

    monkeypatch.setattr(with_qsample, "LogitsSampler", sampler_with_a_slow_upload)
    monkeypatch.setattr(workloads, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    np.save(tmp_path / "logits.npy", np.zeros((1, VOCAB), np.float32))
    (tmp_path / "sampler").symlink_to(sampler_bundle(VOCAB))
    sample = contenders.ours("native-cuda").sampler(tmp_path, 1).measure([workloads.Settings()])
    assert sample[STEP] == pytest.approx(0.02)


def test_transformers_says_its_type_and_whether_it_compiled(checkpoint, monkeypatch):
    monkeypatch.setattr(CompiledGenerator, "device", "cpu")
    peer, work = CompiledGenerator(checkpoint("llama"), 2, 1), Load.even(2).work(VOCAB, 0)
    assert peer.warm_up(work) == "bfloat16, static cache, not compiled" and peer.loaded.dtype == torch.bfloat16
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    peer.loaded.generation_config.compile_config = transformers.CompileConfig()
    peer.loaded.generation_config.compile_config._compile_all_devices = True  # as it does on a GPU unasked
    assert peer.warm_up(work) == "bfloat16, static cache, compiled"


def test_genais_builder_takes_the_cuda_options_and_its_cpu_build_is_refused(checkpoint, monkeypatch):
    import onnxruntime_genai as og

    def run_here(command, **_):  # a new process would spend ten seconds on its imports
        monkeypatch.setattr(sys, "argv", command[2:])
        runpy.run_module(command[2], run_name="__main__")
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(sys, "path", [*sys.path])  # the builder adds its own folder
    monkeypatch.setattr(models, "subprocess", SimpleNamespace(run=run_here))
    folder = models.fastest_genai_model(models.Model("tiny", "float32", str(checkpoint("llama3-rope"))), "cuda")
    config = json.loads((folder / with_genai.CONFIG).read_text())
    assert config["model"]["decoder"]["session_options"]["provider_options"] == [{"cuda": {"enable_cuda_graph": "1"}}]
    assert config["search"]["past_present_share_buffer"]  # without which it refuses to capture
    assert ir.load(folder / "model.onnx").graph.outputs[-1].dtype == ir.DataType.FLOAT16
    monkeypatch.setattr(og, "is_cuda_available", lambda: False)
    with pytest.raises(QsampleError, match="has no CUDA"):
        with_genai.GenaiCudaGenerator(folder, 1, 1)


def test_the_llama_shape_has_as_many_weights_as_llama_3_2_1b():
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**models.SHAPES["llama-shape"])
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() == 1_235_814_400

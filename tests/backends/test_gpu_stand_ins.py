"""What is particular to the CUDA back ends, with stand-ins behind the driver, TensorRT and the providers."""

import gc
import json
import sys

import numpy as np
import onnxruntime as ort
import pytest
import torch

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams
from qsample.backends import Setup, open_backend, resolve
from qsample.backends.device.capture import CAPTURE_AT
from qsample.backends.onnxruntime import installs
from qsample.backends.tensorrt import backend as tensorrt
from qsample.backends.tensorrt.plan_profiles import DECODE, PREFILL
from qsample.bundle import Bundle, write_manifest
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from tests.backends import workload
from tests.backends.stand_ins import STAND_IN_BACKENDS, stand_in_gpu

ODD = 773  # no row of the penalty state but the first is aligned


@pytest.fixture
def gpu():
    with stand_in_gpu() as machine:
        yield machine


@pytest.fixture(scope="module")
def expected(bundle):
    return workload.generate(bundle("llama"), "onnxruntime")


@pytest.fixture
def flat(sampler_bundle):
    return sampler_bundle(ODD, no_control_flow=True)


def edit_record(folder, **changes):
    path = folder / "model.plan.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_tensorrt_provider_has_a_profile_for_the_dense_graph_too(gpu, bundle, expected):
    workload.assert_same(workload.generate(bundle("llama", no_control_flow=True), "onnxruntime-tensorrt"), expected)


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_mixed_requests_with_slot_moves_give_the_cpu_tokens(gpu, bundle, expected, backend, monkeypatch):
    moves, move = [], Batch.move
    monkeypatch.setattr(Batch, "move", lambda *arguments: (moves.append(1), move(*arguments)))
    workload.assert_same(workload.generate(gpu.compiled(bundle("llama"), workload.SLOTS), backend), expected)
    assert moves
    if backend == "tensorrt":
        assert {(profile, width > 1) for profile, _, width in gpu.runs} == {(PREFILL, True), (DECODE, False)}
        assert gpu.counts["captures"] == 0  # this graph has control flow


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_the_sampler_alone_gives_the_cpu_tokens_from_any_thread(gpu, sampler_bundle, backend):
    tokens = workload.sample(gpu.compiled(sampler_bundle(ODD)), backend)
    assert tokens == workload.sample(sampler_bundle(ODD), "onnxruntime")
    assert [row[1] >= 0 for row in tokens[4:8]] == [True, False, False, True]


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_static_shapes_give_the_cpu_tokens(gpu, sampler_bundle, backend):
    static = sampler_bundle(ODD, no_control_flow=True, batch_size=workload.SLOTS, prefill_length=2)
    assert workload.sample(gpu.compiled(static), backend) == workload.sample(static, "onnxruntime")
    assert (gpu.counts["replays"] > 0) == (backend == "tensorrt")


def test_every_range_of_slots_runs_as_on_the_cpu_and_leaves_the_others_alone(gpu, bundle):
    """The tiny model's cache is aligned at every second slot, so some of these ranges are staged and some are cut."""
    opened, results = Bundle(gpu.compiled(bundle("llama"))), []
    for backend in ("tensorrt", "onnxruntime"):
        batch = Batch(backend, opened, Setup(5, 1))
        for slot in range(5):
            batch.admit(slot, Request([], 1, SamplingParams(frequency_penalty=2.0, logprobs=0), slot, frozenset(), 0))
        ranges = [range(start, stop) for start in range(5) for stop in range(start + 1, 6)]
        runs = (batch.run(rows, [[5 + slot, 9 + rows.stop] for slot in rows]) for rows in ranges)
        results.append(np.concatenate([np.hstack([out["tokens"], out["token_logprobs"]]) for out in runs]))
    np.testing.assert_allclose(*results, atol=1e-3)
    assert len(gpu.runs) > len(ranges)


def test_decode_steps_replay_a_captured_graph(gpu, flat):
    assert workload.sample(gpu.compiled(flat), "tensorrt") == workload.sample(flat, "onnxruntime")
    assert (gpu.counts["captures"], gpu.counts["replays"]) == (1, 12 - CAPTURE_AT)


def test_the_oldest_graph_makes_way(gpu, flat, monkeypatch):
    monkeypatch.setattr(tensorrt, "MAX_GRAPHS", 2)
    logits, results = {"logits": np.zeros((1, 1, ODD), np.float32)}, []
    for backend in ("tensorrt", "onnxruntime"):
        batch = Batch(backend, Bundle(gpu.compiled(flat)), Setup(3, 1))
        for slot in range(3):
            batch.admit(slot, Request([], 1, SamplingParams(top_k=5), slot, frozenset(), 0))
        results.append([batch.run(range(s, s + 1), [[s]], logits)["tokens"].item() for s in [0, 1, 2] * 8])
        assert backend != "tensorrt" or (len(gpu.graphs) == 2 and gpu.counts["captures"] > 3)
    assert results[0] == results[1]


def test_a_failed_capture_is_tried_once_and_changes_no_token(gpu, flat):
    gpu.refuses_capture = True
    assert workload.sample(gpu.compiled(flat), "tensorrt") == workload.sample(flat, "onnxruntime")
    assert (gpu.counts["captures"], gpu.counts["replays"]) == (1, 0)


@pytest.mark.parametrize("control_flow", [True, False])
def test_tensorrt_rtx_captures_for_itself(sampler_bundle, flat, control_flow):
    source = sampler_bundle(ODD) if control_flow else flat
    with stand_in_gpu("tensorrt_rtx") as gpu:
        assert workload.sample(gpu.compiled(source), "tensorrt") == workload.sample(source, "onnxruntime")
    assert gpu.counts["captures"] == 0
    assert (gpu.counts["runs with TensorRT's own graphs"] == 0) == control_flow


def test_dropping_a_back_end_frees_the_gpu(gpu, flat):
    workload.sample(gpu.compiled(flat), "tensorrt")
    gc.collect()
    assert gpu.counts["replays"] > 0
    assert not (gpu.device or gpu.pinned or gpu.streams or gpu.graphs)


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_slots_that_do_not_fit_say_how_many_would(gpu, bundle, backend):
    folder, gpu.memory = gpu.compiled(bundle("llama")), 5 << 20
    with pytest.raises(QsampleError, match="GPU memory is free: 4 slots would fit"):
        LLM(folder, backend=backend, slots=16)
    gc.collect()
    assert len(LLM(folder, backend=backend, slots=4).generate([5], SamplingParams(max_tokens=1))[0].token_ids) == 1


def flip_a_byte(folder, gpu):
    content = bytearray((folder / "model.plan").read_bytes())
    content[-1] ^= 1
    (folder / "model.plan").write_bytes(content)


def change_the_graph(folder, gpu):
    with (folder / "model.onnx").open("ab") as file:
        file.write(b"\x28\x01")  # sets model_version
    write_manifest(folder, Bundle(folder).manifest)


STALE = {
    "is missing": lambda folder, gpu: (folder / "model.plan").unlink(),
    "is damaged": flip_a_byte,
    "missing or damaged model.plan.json": lambda folder, gpu: (folder / "model.plan.json").unlink(),
    "or damaged model.plan.json": lambda folder, gpu: edit_record(folder, max_slots="4"),
    "another release": lambda folder, gpu: edit_record(folder, format_version=2),
    "built with tensorrt 0.9, and this machine has tensorrt 11.0": lambda f, _: edit_record(f, library="tensorrt 0.9"),
    r"built for Stand-in GPU \(compute capability 8.9\), and .* has Other": lambda _, g: setattr(g, "name", "Other"),
    "another graph": change_the_graph,
    "at most 2 slots, not 4.*--max-slots 4": lambda folder, gpu: edit_record(folder, max_slots=2),
    "does not load.*Serialization": lambda folder, gpu: setattr(gpu, "refuses_plan", True),
}


@pytest.mark.parametrize("cause", STALE)
def test_a_plan_that_does_not_match_says_to_recompile(gpu, sampler_bundle, cause):
    folder = gpu.compiled(sampler_bundle(ODD))
    STALE[cause](folder, gpu)
    with pytest.raises(QsampleError, match=cause) as caught:
        LogitsSampler(folder, slots=4, backend="tensorrt")
    assert f"recompile, run `qsample compile --model {folder}" in str(caught.value)


def test_an_rtx_plan_is_built_with_no_gpu_and_runs_on_any_that_rtx_supports(sampler_bundle):
    with stand_in_gpu("tensorrt_rtx") as gpu:
        gpu.present = False
        folder = gpu.compiled(sampler_bundle(ODD))
        assert json.loads((folder / "model.plan.json").read_text())["gpu"] == "any that tensorrt_rtx supports"
        gpu.present, gpu.name = True, "Other"
        assert resolve("auto", Bundle(folder)) == "tensorrt"
        gpu.capability = (7, 5)
        with pytest.raises(QsampleError, match=r"cannot run on Other \(compute capability 7.5\)"):
            LogitsSampler(folder, backend="tensorrt")


def test_tensorrt_itself_needs_a_gpu_to_compile(gpu, sampler_bundle):
    gpu.present = False
    with pytest.raises(QsampleError, match=r"`tensorrt-rtx` needs none.*no NVIDIA GPU"):
        gpu.compiled(sampler_bundle(ODD))


@pytest.mark.filterwarnings("error")
def test_auto_takes_tensorrt_only_with_a_matching_plan_and_a_gpu(gpu, sampler_bundle):
    compiled = Bundle(gpu.compiled(sampler_bundle(ODD), max_slots=4))
    assert resolve("auto", Bundle(sampler_bundle(ODD))) == "native"
    assert isinstance(open_backend("auto", compiled, Setup(4)), tensorrt.TensorRTBackend)
    with pytest.warns(UserWarning, match="running without TensorRT.*--max-slots 5"):
        assert not isinstance(open_backend("auto", compiled, Setup(5)), tensorrt.TensorRTBackend)
    gpu.present = False
    assert resolve("auto", compiled) == "native"


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_no_gpu_and_no_cuda_bindings_are_errors(gpu, sampler_bundle, backend, monkeypatch):
    folder, gpu.present = gpu.compiled(sampler_bundle(ODD)), False
    with pytest.raises(QsampleError, match=r"no NVIDIA GPU is usable.*CUDA_ERROR_NO_DEVICE"):
        LogitsSampler(folder, backend=backend)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(QsampleError, match="pip install cuda-bindings"):
        LogitsSampler(folder, backend=backend)


@pytest.mark.parametrize(
    ("backend", "provider"),
    [
        ("onnxruntime-cuda", "CUDAExecutionProvider"),
        ("onnxruntime-tensorrt", "TensorrtExecutionProvider"),
        ("onnxruntime-tensorrt", "CUDAExecutionProvider"),
    ],
)
def test_a_missing_or_dropped_provider_is_an_error(gpu, sampler_bundle, backend, provider):
    gpu.broken_providers = [provider]
    with pytest.raises(QsampleError, match=f"could not start {provider}"):
        LogitsSampler(sampler_bundle(ODD), backend=backend)
    gpu.providers.remove(provider)
    with pytest.raises(QsampleError, match=f"has no {provider}.*pip install 'onnxruntime-gpu"):
        LogitsSampler(sampler_bundle(ODD), backend=backend)


def test_two_onnx_runtimes_stop_the_gpu_back_ends_only(gpu, sampler_bundle, monkeypatch):
    monkeypatch.setattr(installs, "version", lambda name: ort.__version__)
    with pytest.raises(QsampleError, match=r"installed over each other.*pip uninstall -y onnxruntime onnxruntime-gpu"):
        LogitsSampler(sampler_bundle(ODD), backend="onnxruntime-cuda")
    assert LogitsSampler(sampler_bundle(ODD), backend="onnxruntime").step(np.zeros((1, ODD))).tolist() == [-1]


@pytest.mark.parametrize(("cuda", "reason"), [(None, "was built without CUDA"), ("13.0", "sees no NVIDIA GPU")])
def test_torch_without_cuda_says_why(sampler_bundle, monkeypatch, cuda, reason):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(QsampleError, match=f"needs CUDA.*{reason}"):
        LogitsSampler(sampler_bundle(ODD), backend="torch-cuda")


def test_a_back_end_whose_library_is_absent_names_it(sampler_bundle, monkeypatch):
    folder = sampler_bundle(ODD)
    monkeypatch.delitem(sys.modules, "qsample.backends.torch.backend", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(QsampleError, match="the torch-cuda back end needs torch"):
        LogitsSampler(folder, backend="torch-cuda")

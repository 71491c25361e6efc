"""The webgpu target and back end on a real WebGPU device, against ONNX Runtime's CPU provider."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from qsample import LLM, QsampleError, SamplingParams, export
from qsample.backends import Setup, open_backend
from qsample.bundle import Bundle
from qsample.bundle.layout import row_bytes
from qsample.bundle.manifest import DENSE, STEP
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.store.locate import locate
from tests.backends import workload
from tests.exporter.test_families import generation_error, some_ids
from tests.graph import operators
from tests.runtime.test_prefixes import count_fed, two_conversations
from tests.runtime.test_scoring import prompts, scoring_error
from tests.runtime.test_speculation import assert_same, drafting, requests
from tests.split.shallow import shallow_smollm2

pytestmark = pytest.mark.webgpu
ODD = 20_001  # rows of booleans start inside a word, and the shortlist is found by blocks


@pytest.fixture(scope="module")
def llama(bundle):
    return bundle("llama", target="webgpu", dtype="float32", speculative_tokens=4)


@pytest.fixture
def runs(monkeypatch):
    """Counts the runs of the dense graph, and those of the step that only replay what was captured."""
    from qsample.backends.webgpu import backend as webgpu

    counts, run = Counter(), webgpu._Binding.run

    def counting(binding):
        counts["dense"] += any(port.name == "step_status" for port in binding.session.get_inputs())
        counts["replayed"] += binding.graph_id in binding.session._captured_graph_bindings
        run(binding)

    monkeypatch.setattr(webgpu._Binding, "run", counting)
    return counts


def backend_of(llm):
    return llm._runner.worker.engine.batch.backend


def assert_all_on_device(backend):
    parts = backend.sessions[STEP].get_provider_graph_assignment_info()
    assert {part.ep_name for part in parts} == {"WebGpuExecutionProvider"}
    assert backend.sessions[STEP]._sess.is_webgpu_graph_capture_enabled()  # refused if anything is copied in mid-step


def admitted(backend, folder, slots, **settings):
    batch = Batch(backend, Bundle(folder), Setup(slots, 1))
    for slot in range(slots):
        batch.admit(slot, Request([], 1, SamplingParams(logprobs=0, **settings), slot, frozenset(), 0))
    return batch


def test_prompts_are_scored_on_the_device_by_steps_that_are_replayed(checkpoint, llama, runs):
    llm = LLM(llama, backend="webgpu", slots=2)
    assert scoring_error(llm, checkpoint("llama"), prompts(200, 20, 20)) < 1e-4 and runs["replayed"]
    parts = backend_of(llm).sessions["score"].get_provider_graph_assignment_info()
    on_host = {node.op_type for part in parts if "WebGpu" not in part.ep_name for node in part.get_nodes()}
    assert on_host <= {"Shape", "Concat", "Slice", "Gather", "Unsqueeze"}


def test_two_layers_of_smollm2_give_the_cpu_tokens_on_both_paths_with_capture(shared, tmp_path, runs):
    model = shallow_smollm2(shared)
    folder = export(model, tmp_path / "out", target="webgpu", dtype="float32", max_context=128)
    prompts = ["Once upon a time", "The sea is"]
    settings = [{"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.2}, {"temperature": 1.2, "top_p": 0.95}]
    params = [SamplingParams(seed=seed, max_tokens=7, logprobs=0, **each) for seed, each in enumerate(settings)]
    llm = LLM(folder, backend="webgpu", slots=2)
    assert_all_on_device(backend_of(llm))
    runs.clear()
    found = llm.generate(prompts, params)
    expected = LLM(locate(model, target="onnxruntime").path, slots=2).generate(prompts, params)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-3)
    assert runs["dense"] >= 5 and runs["replayed"] >= 2


def test_attention_and_norms_are_fused_in_operators_that_a_browser_has(llama):
    model = ir.load(llama / "model.webgpu.onnx")
    found = operators(llama / "model.webgpu.onnx")
    fused = ("GroupQueryAttention", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
    assert [found[name] for name in fused] == [4, 1, 8]
    assert [found[name] for name in ("Softmax", "Cos", "ScatterElements")] == [0, 0, 6]
    assert {len(node.inputs) for node in model.graph if node.op_type == "GroupQueryAttention"} == {9}


def test_long_prompts_and_slot_moves_give_the_cpu_tokens(llama, bundle, runs, monkeypatch):
    expected = workload.generate(bundle("llama"), "onnxruntime")
    moves, move = [], Batch.move
    monkeypatch.setattr(Batch, "move", lambda *arguments: (moves.append(1), move(*arguments)))
    workload.assert_same(workload.generate(llama, "webgpu"), expected)
    assert moves and runs["dense"] > 10 and runs["replayed"] > 10


def test_drafts_masks_and_beams_give_the_cpu_tokens_while_captures_make_way(llama, llm, runs, monkeypatch):
    monkeypatch.setattr("qsample.backends.webgpu.backend.MAX_BINDINGS", 6)
    speculating = drafting(LLM(llama, backend="webgpu", slots=5, speculate="lookup"))
    backend = backend_of(speculating)
    assert_all_on_device(backend)
    assert_same(speculating.generate(*requests(16, longest=40)), llm.generate(*requests(16, longest=40)))
    assert runs["dense"] and runs["replayed"]
    assert len(backend.sessions[STEP]._captured_graph_bindings) <= 6 < next(backend._graph_ids)


def test_a_second_turn_reuses_the_cache_on_the_device(llama, bundle):
    llm = LLM(llama, backend="webgpu", slots=3)
    fed = count_fed(llm)
    assert two_conversations(llm) == two_conversations(LLM(bundle("llama"), slots=1, prefix_cache=False))
    assert sum(fed) < 300  # 468 with no reuse


def test_every_range_of_slots_runs_as_on_the_cpu_and_leaves_the_others_alone(llama, bundle, monkeypatch):
    monkeypatch.setattr("qsample.backends.device.backend.MAX_STAGED", 2)
    ranges, results = [range(start, stop) for start in range(4) for stop in range(start + 1, 5)], []
    for backend, folder in (("webgpu", llama), ("onnxruntime", bundle("llama"))):
        batch = admitted(backend, folder, 4, frequency_penalty=2.0)
        outputs = (batch.run(rows, [[5 + slot, 9 + rows.stop] for slot in rows]) for rows in ranges)
        results.append(np.concatenate([np.hstack([out["tokens"], out["token_logprobs"]]) for out in outputs]))
    np.testing.assert_allclose(*results, atol=1e-3)


def test_no_state_or_logits_go_to_the_host_or_come_from_it(llama, monkeypatch):
    batch, moved = admitted("webgpu", llama, 1, top_p=0.9), Counter()
    batch.run(range(1), [[5]])
    device = batch.backend.device
    upload, download = device.upload, device.download
    monkeypatch.setattr(device, "upload", lambda to, host: (moved.update(up=host.size), upload(to, host)))
    monkeypatch.setattr(device, "download", lambda host, at: (moved.update(down=host.size), download(host, at)))
    batch.run(range(1), [[6]])
    signature = Bundle(llama).manifest.signature
    assert moved == {"up": 256 * (len(signature.inputs) + 1), "down": 2 * 256 * len(signature.outputs)}


def test_the_sampler_alone_gives_the_cpu_tokens_from_any_thread(sampler_bundle, runs):
    folder = sampler_bundle(ODD, target="webgpu")
    assert workload.sample(folder, "webgpu") == workload.sample(sampler_bundle(ODD), "onnxruntime")
    assert runs["dense"] and runs["replayed"]


def test_clear_and_copy_touch_one_slot_even_where_rows_share_a_word(sampler_bundle):
    backend = open_backend("webgpu", Bundle(sampler_bundle(ODD, target="webgpu")), Setup(4))
    assert_all_on_device(backend)
    assert set(backend.sessions) == {STEP, DENSE}
    random = np.random.default_rng(0)
    state = [random.integers(0, 2, (4, ODD)).astype(port.dtype) for port in backend.layout.history]
    for slot in range(4):
        backend.set_history(slot, [array[slot] for array in state])
    backend.copy(3, 2, 10)
    backend.clear(1)
    for port, array in zip(backend.layout.history, state, strict=True):
        array[1], array[2] = 0, array[3]
        found = np.empty(4 * row_bytes(port), np.uint8)
        backend.device.download(found, backend._row(port, 0))
        np.testing.assert_array_equal(found.view(port.dtype).reshape(4, ODD), array)


@pytest.mark.parametrize(
    ("family", "options", "fused", "tolerance"),
    [("gemma3", {"quantize": "int4", "calibration": "none"}, 2, 1e-3), ("llama", {"quantize": "int8"}, 4, 0.1)],
)
def test_quantized_models_in_their_default_type_agree_with_the_cpu(bundle, runs, family, options, fused, tolerance):
    """Gemma 3 is float32, and its windows are not fused. Llama is float16, whose rounding may change a token."""
    from qsample.exporter.check import _only
    from qsample.exporter.targets.webgpu import TARGET

    folder = bundle(family, target="webgpu", **options)
    assert Bundle(folder).manifest.options.dtype == {"gemma3": "float32", "llama": "float16"}[family]
    assert operators(folder / "model.webgpu.onnx")["GroupQueryAttention"] == fused
    assert operators(folder / "model.webgpu.onnx")["RotaryEmbedding"] == 2 * (4 - fused)
    ids = np.random.default_rng(0).integers(4, 200, (2, 37)).tolist()
    steps = [[ids[0][:31], ids[1][:9]], *([[ids[0][at]], [ids[1][at]]] for at in range(31, 37))]

    def best_logprobs(batch):
        for slot in range(2):
            batch.admit(slot, Request([], 1, SamplingParams(temperature=0, logprobs=0), slot, frozenset(), 0))
        return [batch.run(range(2), chunks)["top_logprobs"].copy() for chunks in steps]

    on_device = Batch("webgpu", Bundle(folder), Setup(2))
    assert_all_on_device(on_device.backend)
    with _only(Bundle(folder), "webgpu", TARGET) as for_cpu:  # the form that the export checked against the source
        expected = best_logprobs(Batch("onnxruntime", for_cpu, Setup(2, 1)))
    np.testing.assert_allclose(best_logprobs(on_device), expected, atol=tolerance)
    assert runs["replayed"]


def test_a_bundle_without_the_target_says_which_to_export(sampler_bundle):
    with pytest.raises(QsampleError, match="--target webgpu"):
        open_backend("webgpu", Bundle(sampler_bundle(ODD)), Setup(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2}, "leave out --batch-size"),
        ({"prefill_length": 8}, "leave out --prefill-length"),
        ({"quantize": "int8", "coarse_head": True}, "leave out --coarse-head"),
        ({"opset": 18}, "needs --opset 24"),
        ({"quantize": "fp8"}, "quantize to int8 or int4"),
        ({"dtype": "bfloat16"}, "use --dtype float32 or float16"),
        ({"speculative_tokens": 31}, "speculative_tokens must be .* 30"),
    ],
)
def test_what_it_cannot_do_is_refused_at_export(bundle, options, message):
    with pytest.raises(QsampleError, match=message):
        bundle("llama", target="webgpu", **options)


def test_with_no_driver_the_error_says_what_is_needed(sampler_bundle, tmp_path):
    code = f"import qsample; qsample.LogitsSampler({str(sampler_bundle(ODD, target='webgpu'))!r}, backend='webgpu')"
    no_driver = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tmp_path / "none.json"))
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | no_driver, capture_output=True, text=True)
    assert "QsampleError: WebGPU finds no GPU" in done.stderr


def test_a_ring_is_written_in_place_by_steps_that_are_replayed(checkpoint, bundle, runs):
    llm = LLM(bundle("long-qwen2", target="webgpu", dtype="float32"), backend="webgpu", slots=2)
    assert [port.shape[2] for port in backend_of(llm).layout.ports[3:]] == [320, 320, 2303, 2303]
    assert generation_error(llm, checkpoint("long-qwen2"), some_ids(700, 315), count=9)[0] < 1e-4 and runs["replayed"]


@pytest.mark.parametrize("family", ["mixtral", "lfm2", "granite-mamba"])
def test_experts_and_hybrids(checkpoint, bundle, runs, family):
    llm = LLM(bundle(family, target="webgpu", dtype="float32"), backend="webgpu", slots=2)
    assert_all_on_device(backend_of(llm))
    assert generation_error(llm, checkpoint(family), some_ids(40, 3, 9), count=8)[0] < 1e-4 and runs["replayed"]

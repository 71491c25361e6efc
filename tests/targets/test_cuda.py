"""What the `cuda` target computes, on the CPU; and what `model.onnx` owes to ONNX Runtime's GPU providers."""

import shutil
import sys
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, export
from qsample.backends.onnxruntime import gpu as onnxruntime_gpu
from qsample.bundle import Bundle, write_manifest
from qsample.exporter import check
from qsample.exporter.targets.cuda import TARGET
from qsample.limits import MAX_VOCAB
from tests import portability
from tests.backends import fake_cuda, workload
from tests.graph import Graph, one_thread, operators
from tests.runtime.test_speculation import assert_same, drafting, requests
from tests.targets.cuda_stand_in import HostDriver


class CpuBinding:
    def __init__(self, binding):
        self.binding = binding

    def bind_input(self, name, device, index, *tensor):
        self.binding.bind_input(name, "cpu", index, *tensor)

    def bind_output(self, name, device, index, *tensor):
        self.binding.bind_output(name, "cpu", index, *tensor)

    def synchronize_outputs(self):
        pass


class CpuSession:
    """Captures as the provider does: the first run with an id is made three times, and later ones ignore a binding."""

    def __init__(self, graph, setup, providers, exposed=()):
        self.session, self.captured, self.runs = ort.InferenceSession(graph.path, one_thread()), {}, Counter()

    def io_binding(self):
        return CpuBinding(self.session.io_binding())

    def run_with_iobinding(self, binding, options):
        number = int(options.get_run_config_entry("gpu_graph_id"))
        repeats = 1 if number < 0 or number in self.captured else 3
        if number >= 0:
            binding = self.captured.setdefault(number, binding)
        self.runs[number] += 1
        for _ in range(repeats):
            self.session.run_with_iobinding(binding.binding)


def test_the_back_end_gives_the_same_tokens_through_replays_and_the_dense_graph(sampler_bundle, monkeypatch):
    sessions = []
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", HostDriver(fake_cuda.Gpu()))
    monkeypatch.setattr(ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime_gpu, "_check_installed", lambda providers: None)
    monkeypatch.setattr(onnxruntime_gpu, "_open", lambda *given: sessions.append(CpuSession(*given)) or sessions[-1])

    def tokens(bundle, backend):
        sampler, random = LogitsSampler(bundle, slots=4, backend=backend, threads=1), np.random.default_rng(0)
        for slot, settings in enumerate(workload.SETTINGS):
            sampler.admit(slot, SamplingParams(seed=slot, **settings), [slot, 5, 6, 7])
        logits = random.normal(0, 3, (4, 773))  # much the same at each step, so that the penalties decide
        return [sampler.step(logits + random.normal(0, 0.5, logits.shape)).tolist() for _ in range(30)]

    found = tokens(sampler_bundle(773, target="cuda"), "onnxruntime-cuda")
    assert found == tokens(sampler_bundle(773), "onnxruntime")
    step, dense = sessions
    assert step.runs[max(step.runs)] > 20 and max(step.runs) > 0 and list(dense.runs) == [-1]


@pytest.mark.parametrize("kind", portability.KINDS)
def test_the_step_gives_the_portable_graphs_outputs_where_it_is_not_pending(sampler_bundle, kind):
    feeds = next(portability.in_batches(portability.feeds(kind)))
    random = np.random.default_rng(0)
    feeds["token_masks"] = random.random((3, portability.VOCAB)) < [[0.9], [0.5], [0.0]]
    feeds["mask_index"] = random.integers(-1, 3, (500, 1), np.int32)
    feeds["logprobs"][:] = True
    found, expected = (
        ort.InferenceSession(Bundle(sampler_bundle(portability.VOCAB, **options)).graph(name), one_thread()).run(
            ["status", "tokens", "token_logprobs", "top_logprobs", "frequency_state_out"], feeds
        )
        for name, options in (("cuda", {"target": "cuda"}), ("portable", {}))
    )
    settled = found[0][:, 0] != 5
    assert settled.any() == (kind not in ("plain", "wide top-k", "top-p"))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours[settled], theirs[settled], atol=1e-5)
    assert np.array_equal(found[-1], expected[-1])


def test_ragged_idle_and_drafting_rows_attend_as_in_the_cpus_graph(bundle, tmp_path):
    """The CPU's GroupQueryAttention has the contract of CUDA's, and is given the same lengths here."""
    folder = shutil.copytree(bundle("llama", target="cuda", speculative_tokens=4), tmp_path / "bundle")
    expected = workload.generate(bundle("llama", dtype="float16"), "onnxruntime")
    with check._only(Bundle(folder), "cuda", TARGET) as on_cpu:
        write_manifest(folder, on_cpu.manifest)
        workload.assert_same(workload.generate(folder, "onnxruntime"), expected, tolerance=1e-2)
        plain = LLM(folder, slots=5).generate(*requests())
        assert_same(drafting(LLM(folder, slots=5, speculate="lookup")).generate(*requests()), plain)


def test_the_fusions_fire_and_the_step_has_no_control_flow(bundle):
    model = ir.load(bundle("llama", target="cuda", speculative_tokens=4) / "model.cuda.onnx")
    found = operators(bundle("llama", target="cuda", speculative_tokens=4) / "model.cuda.onnx")
    wanted = {"SimplifiedLayerNormalization": 1, "SkipSimplifiedLayerNormalization": 8, "GroupQueryAttention": 4}
    assert (wanted | {"SwiGLU": 4}).items() <= found.items() and "Softmax" not in found
    assert not {"If", "Loop"} & {node.op_type for node in model.graph}
    bounds = [node.inputs[6] for node in model.graph if node.op_type == "GroupQueryAttention"]
    assert all(bound.is_initializer() for bound in bounds)  # a capture would freeze any other


@pytest.mark.parametrize(("target", "count"), [("cuda", 1), ("portable", 2)])
def test_top_k_never_sees_what_gives_junk_ids_on_cuda(sampler_bundle, target, count):
    graph = Graph(sampler_bundle(50257, **{"target": target} if target == "cuda" else {}), target)
    model = onnx.load(graph.session._model_path)
    read = {name for node in model.graph.node for name in node.input}
    rows = [node.input[0] for node in model.graph.node if node.op_type == "TopK" and node.output[1] in read]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in rows)
    graph.session = ort.InferenceSession(model.SerializeToString(), one_thread())

    logits = np.full((2, 1, 50257), -np.inf, np.float32)
    logits[0, 0, [7, 50000]], logits[1, 0, ::2] = [0, np.log(3)], np.nan
    outputs = graph(2, logits=logits, num_tokens=1, temperature=0, logprobs=True)
    assert len(rows) == count and all(np.all(outputs[name] > np.finfo(np.float32).min) for name in rows)
    assert (outputs["tokens"].tolist(), outputs["status"].tolist()) == ([[50000], [-1]], [[0], [2]])
    assert np.exp(outputs["top_logprobs"][0, 0]) == pytest.approx([0.75, 0.25] + [0] * 18)
    assert np.isneginf(outputs["top_logprobs"][0, 0, 2:]).all()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"dtype": "float32"}, "use --dtype float16 or bfloat16"),
        ({"quantize": "fp8"}, "quantize to int8 or int4"),
        ({"opset": 18}, "needs --opset 24"),
        ({"prefill_length": 8}, "leave out --prefill-length"),
        ({"quantize": "int8", "coarse_head": True}, "leave out --coarse-head"),
    ],
)
def test_what_it_cannot_do_is_refused(checkpoint, tmp_path, options, advice):
    with pytest.raises(QsampleError, match=advice):
        export(checkpoint("llama"), tmp_path / "out", target="cuda", **options)


def test_a_portable_graph_that_the_provider_cannot_load_is_refused_with_advice(bundle):
    opened = Bundle(bundle("scripted", dtype="bfloat16", quantize="int8"))
    with pytest.raises(QsampleError, match="Export it with --target cuda"):
        opened.best_graph(onnxruntime_gpu.CudaProviderBackend.runtime)


def test_the_portable_graph_meets_the_tensorrt_providers_two_rules(bundle, sampler_bundle):
    for folder, loop_count in ((bundle("llama"), 2), (sampler_bundle(300, return_probs=True), 3)):
        graph = ir.load(folder / "model.onnx").graph
        for node in graph.all_nodes():
            constants = [x for x in node.inputs if x is not None and ir.convenience.get_const_tensor(x) is not None]
            assert all(constant.graph is node.graph for constant in constants), node.name
        trip_counts = [node.inputs[0] for node in graph.all_nodes() if node.op_type == "Loop"]
        assert len(trip_counts) == loop_count
        assert all(MAX_VOCAB < count.const_value.numpy() < 2**31 for count in trip_counts)

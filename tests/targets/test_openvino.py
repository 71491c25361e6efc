"""The `openvino` target and back end, on OpenVINO's CPU device."""

from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

from qsample import LLM, LogitsSampler, SamplingParams
from qsample.backends.openvino import backend as openvino
from qsample.bundle import Bundle
from qsample.cli import main
from qsample.compat.model import AutoModelForCausalLM
from qsample.errors import ParameterError
from qsample.verify.checks import verify
from tests.exporter.test_families import generation_error, some_ids
from tests.runtime.test_llm import mixed_requests
from tests.runtime.test_scoring import prompts, scoring_error
from tests.runtime.test_speculation import assert_same, drafting, requests
from tests.runtime.test_state import assert_rings_match_eager

needs_openvino = pytest.mark.openvino
LAYERS = 4


@pytest.fixture(scope="module")
def llama(bundle):
    return bundle("llama", target="openvino", speculative_tokens=4)


@pytest.fixture(scope="module")
def paged(llama):
    return LLM(llama, slots=3, device="cpu", backend="openvino")


def backend_of(llm):
    return llm._runner.worker.engine.batch.backend


def compiled_step(llm):
    return backend_of(llm).sessions["step"].request.get_compiled_model()


def kernels(llm):
    nodes = compiled_step(llm).get_runtime_model().get_ops()
    return [(node.get_rt_info()["layerType"].astype(str), node) for node in nodes]


def tokens(llm, prompts, params):
    return [done.token_ids for done in llm.generate(prompts, params)]


@needs_openvino
def test_every_layer_is_fused_and_no_kernel_but_attention_touches_a_cache(paged):
    counts = Counter(kind for kind, _ in kernels(paged))
    assert [counts[kind] for kind in ("PagedAttention", "RoPE", "RMS")] == [LAYERS, 2 * LAYERS, 2 * LAYERS + 1]
    readers = [
        reader.get_node().get_rt_info()["layerType"].astype(str)
        for kind, node in kernels(paged)
        if kind == "Input" and "_cache_" in node.get_friendly_name()
        for reader in node.output(0).get_target_inputs()
    ]
    assert readers == ["PagedAttention"] * 2 * LAYERS
    assert not [output for output in compiled_step(paged).outputs if "cache" in output.get_any_name()]


@needs_openvino
def test_a_step_writes_in_place_and_reads_nothing_past_the_live_blocks(llama, llm):
    ours = LLM(llama, slots=1)
    caches = [array for name, array in backend_of(ours).state.items() if "_cache_" in name]
    for cache in caches:
        cache[:, 2:] = np.nan  # a mask would not hide it
    prompt, params = list(range(4, 44)), SamplingParams(seed=0, max_tokens=20, ignore_eos=True)
    assert tokens(ours, prompt, params) == tokens(llm, prompt, params)
    assert all(cache[:, 1].any() and np.isnan(cache[:, 2:]).all() for cache in caches)


@needs_openvino
def test_prompts_are_scored(checkpoint, paged):
    assert scoring_error(paged, checkpoint("llama"), prompts(300, 20, 20, seed=7)) < 1e-4


@needs_openvino
def test_mixed_requests_give_the_cpus_tokens(paged, llm):
    assert tokens(paged, *mixed_requests(12)) == tokens(llm, *mixed_requests(12))


@needs_openvino
@pytest.mark.parametrize("common", [31, 32, 33, 100])
def test_a_prefix_is_copied_to_other_slots_wherever_it_ends_in_a_block(paged, llm, common, monkeypatch):
    backend, lengths = backend_of(paged), []
    copy = backend.copy
    monkeypatch.setattr(backend, "copy", lambda a, b, length: (lengths.append(length * (a != b)), copy(a, b, length)))
    prompt = np.random.default_rng(common).integers(4, 250, common + 1).tolist()
    params = SamplingParams(seed=0, n=3, max_tokens=8, logprobs=0, ignore_eos=True)
    for ours, theirs in zip(paged.generate(prompt, params), llm.generate(prompt, params), strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
    assert max(lengths) >= common


@needs_openvino
def test_speculation_under_every_kind_of_setting_changes_no_token(llama, llm):
    speculating = drafting(LLM(llama, slots=3, speculate="lookup"))
    assert_same(speculating.generate(*requests(20)), llm.generate(*requests(20)))


@needs_openvino
def test_it_runs_as_it_is_written_where_the_paged_operator_is_refused(llama, llm, monkeypatch):
    operators = openvino.import_openvino().op
    real = operators._PagedAttentionExtension
    monkeypatch.setattr(operators, "_PagedAttentionExtension", lambda inputs: real(inputs[:-1]))
    with pytest.warns(UserWarning, match="without paged attention"):
        plain = LLM(llama, slots=3)
    assert tokens(plain, *mixed_requests(4)) == tokens(llm, *mixed_requests(4))


@needs_openvino
def test_int4_and_int8_stay_compressed_and_windows_are_kept(bundle):
    path = bundle("gemma3", target="openvino", quantize="int4", calibration="none")
    found = kernels(LLM(path))
    weights = Counter(
        node.get_input_element_type(1).get_type_name() for kind, node in found if kind == "FullyConnected"
    )
    assert weights == {"u4": 4 * (LAYERS - 2), "u8": 4 * 2 + 1}  # the first and last layers and the head keep 8 bits
    assert sum(kind == "PagedAttention" for kind, _ in found) == LAYERS
    report = verify(Bundle(path), tokens=63)
    assert report.backend == "openvino" and report.passed, report.as_table()


@needs_openvino
def test_the_sampler_alone_draws_the_cpus_tokens(sampler_bundle):
    ours = LogitsSampler(sampler_bundle(700, target="openvino"), slots=2, backend="openvino", device="CPU")
    theirs = LogitsSampler(sampler_bundle(700), slots=2)
    for sampler in (ours, theirs):
        sampler.admit(0, SamplingParams(seed=0, top_k=20, repetition_penalty=1.5))
        sampler.admit(1, SamplingParams(seed=1, top_p=0.99, frequency_penalty=1))
    for logits in np.random.default_rng(0).normal(size=(30, 2, 700)):
        assert ours.step(logits).tolist() == theirs.step(logits).tolist()


@needs_openvino
def test_the_chosen_device_compiles_the_graph_and_an_npu_gets_no_float32_one(llama, monkeypatch):
    ov, asked = openvino.import_openvino(), []

    class Core(ov.Core):
        available_devices = ("CPU", "GPU.0", "GPU.1", "NPU")

        def compile_model(self, model, device, config):
            asked.append((device, config["INFERENCE_PRECISION_HINT"]))
            return super().compile_model(model, "CPU", config)

    monkeypatch.setattr(ov, "Core", Core)
    AutoModelForCausalLM.from_pretrained(llama, backend="openvino", device="gpu")
    command = ["generate", "--model", str(llama), "--prompt", "a", "--max-tokens", "2", "--backend", "openvino"]
    assert CliRunner().invoke(main, [*command, "--device", "GPU.1"]).exit_code == 0
    assert asked == [("GPU.0", "f32"), ("GPU.1", "f32")]
    with pytest.raises(ParameterError, match="--target npu"):
        LLM(llama, backend="openvino", device="NPU")


@needs_openvino
def test_an_unknown_device_gets_the_list_before_any_export():
    with pytest.raises(ParameterError, match=r"finds here \(CPU.*got 'TPU'") as caught:
        LLM("no/such-model", backend="openvino", device="TPU")
    assert caught.value.field == "device"


@pytest.mark.parametrize(
    "command", ["generate --prompt a", "serve --port 0", "verify", "dataset --total-tokens 9 -o x"]
)
def test_other_back_ends_take_no_device(command):
    result = CliRunner().invoke(main, [*command.split(), "--model", "no/such-model", "--device", "GPU"])
    assert result.exit_code != 0
    assert "applies only to the openvino back end" in result.output


@needs_openvino
def test_a_window_is_paged_in_a_ring(checkpoint, bundle):
    llm = LLM(bundle("long-qwen2", target="openvino", speculative_tokens=4), slots=2, speculate="lookup")
    assert [port.shape[1] for port in backend_of(llm).layout.ports[3:]] == [11, 11, 72, 72]
    assert_rings_match_eager(llm, checkpoint("long-qwen2"))


@needs_openvino
def test_a_hybrid_with_routed_experts(checkpoint, bundle):
    llm = LLM(bundle("qwen3-next", target="openvino"), slots=3)
    assert generation_error(llm, checkpoint("qwen3-next"), some_ids(1, 30, 29, 7, 2))[0] < 1e-4

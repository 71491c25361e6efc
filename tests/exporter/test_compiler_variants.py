"""Graphs for NPUs and graph capture: no control flow, static shapes, opset 18."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from qsample import LLM, LogitsSampler, SamplingParams, export
from qsample.bundle import Bundle
from qsample.signature import Status
from qsample.verify.checks import verify
from tests import reference
from tests.runtime.test_llm import mixed_requests

VARIANTS = {
    "no control flow": {"no_control_flow": True},
    "static": {"batch_size": 3, "prefill_length": 16},
    "opset 18": {"opset": 18},
}


@pytest.fixture(params=VARIANTS)
def variant(request, bundle):
    return bundle("llama", **VARIANTS[request.param])


@pytest.mark.openvino
def test_each_variant_passes_verify_on_the_standard_graph(variant):
    report = verify(Bundle(variant), backend="openvino", tokens=64)
    assert report.passed, report.as_table()


def test_each_variant_gives_the_default_graphs_tokens_under_top_k(variant, llm):
    prompts, params = mixed_requests(8)
    params = [replace(each, top_k=20, logit_bias=None, stop_token_ids=[7, 8], frequency_penalty=0.5) for each in params]
    assert LLM(variant).generate(prompts, params) == llm.generate(prompts, params)


def test_each_variant_is_valid(variant):
    onnx.checker.check_model(variant / "model.onnx", full_check=True)


def load(bundle, name, file="model.onnx"):
    return onnx.load(bundle("llama", **VARIANTS[name]) / file)


def test_each_variant_lacks_what_it_promises_to(bundle):
    for file in ("model.onnx", "model.onnxruntime.onnx", "model.native.onnx"):
        assert not {"If", "Loop"} & {node.op_type for node in load(bundle, "no control flow", file).graph.node}
    assert [(opset.domain, opset.version) for opset in load(bundle, "opset 18").opset_import] == [("", 18)]
    for file, length in (("model.onnx", 16), ("model.decode.onnx", 1)):
        graph = load(bundle, "static", file).graph
        shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in (*graph.input, *graph.output)}
        assert shapes["input_ids"] == [3, length]
        assert all(map(all, shapes.values()))


def test_a_static_bundle_refuses_what_does_not_fit(bundle):
    static = bundle("llama", **VARIANTS["static"])
    with pytest.raises(ValueError, match="static batch size, 3"):
        LLM(static, slots=4)
    with pytest.raises(ValueError, match="at most 32 logit_bias_ids"):
        LLM(static, slots=2).generate("a", SamplingParams(logit_bias=dict.fromkeys(range(33), 1)))


@pytest.mark.parametrize(
    "options",
    [
        {"opset": 18, "quantize": "int8"},
        {"opset": 17},
        {"no_control_flow": True, "return_probs": True},
        {"batch_size": 0},
    ],
    ids=str,
)
def test_impossible_options_are_refused_at_once(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        export("anything", tmp_path / "out", **options)


def test_without_control_flow_tokens_follow_the_whole_distribution(sampler_bundle):
    logits, slots = np.random.default_rng(0).normal(size=900).astype(np.float32), 50
    sampler = LogitsSampler(sampler_bundle(900, no_control_flow=True, max_top_k=40), backend="onnxruntime", slots=slots)
    for slot in range(slots):
        sampler.admit(slot, SamplingParams(seed=slot))
    tokens = np.concatenate([sampler.step(np.tile(logits, (slots, 1))).copy() for _ in range(100)])
    assert set(sampler.outputs["status"].ravel()) == {Status.OK}
    assert reference.chi_square(tokens, reference.distribution(logits, SamplingParams())) > 1e-4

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
from tests.backends.test_plan import assert_builds
from tests.graph import Graph, seed_bytes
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


@pytest.mark.tensorrt
def test_each_variant_builds_a_plan(variant, tmp_path):
    onnx.checker.check_model(variant / "model.onnx", full_check=True)
    assert_builds(variant, tmp_path)


def load(bundle, name, file="model.onnx"):
    return onnx.load(bundle("llama", **VARIANTS[name]) / file)


def test_each_variant_lacks_what_it_promises_to(bundle):
    assert not {"If", "Loop"} & {node.op_type for node in load(bundle, "no control flow").graph.node}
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


LOGITS = np.random.default_rng(0).normal(size=900).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({}, Status.TRUNCATED),
        ({"top_p": 0.9}, Status.TRUNCATED),
        ({"min_p": 0.01}, Status.TRUNCATED),
        ({"min_p": 0.5}, Status.OK),
        ({"top_k": 40, "top_p": 0.9, "logit_bias": {0: 3}}, Status.OK),
        ({"temperature": 0}, Status.OK),
    ],
    ids=str,
)
def test_without_control_flow_the_status_says_when_the_distribution_changed(sampler_bundle, settings, status):
    sampler = LogitsSampler(sampler_bundle(900, no_control_flow=True, max_top_k=40))
    sampler.admit(0, SamplingParams(**settings))
    assert sampler.step(LOGITS[None]) >= 0
    assert sampler.outputs["status"] == status


def test_without_control_flow_tokens_follow_the_top_max_top_k(sampler_bundle):
    graph = Graph(sampler_bundle(900, no_control_flow=True, max_top_k=40))
    tokens = graph(5000, logits=LOGITS, num_tokens=1, seed=seed_bytes(range(5000)))["tokens"]
    assert reference.chi_square(tokens, reference.distribution(LOGITS, SamplingParams(top_k=40))) > 1e-4
    assert graph(logits=np.arange(900) % 3 == 2, num_tokens=1, temperature=0)["tokens"] == 2

"""Which operators each family's graphs are left with. A lost fusion costs speed and changes no token."""

import re

import onnx_ir as ir
import pytest
import transformers

from tests.checkpoints import FAMILIES, SIMILAR
from tests.graph import operators

# What a norm, a rotary embedding or a gate is made of when no kernel has taken it.
STOCK_NORM = {"ReduceMean", "Pow", "Sqrt", "Reciprocal"}
FUSED_NORM = {"LayerNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"}
STOCK_ROTARY = {"Sin", "Cos", "Neg"}
# These have nothing but attention and feed-forward layers, so larger operations take in all their small ones.
PLAIN = ["llama", "llama3-rope", "llama-dynamic-rope", "mistral", "qwen2", "qwen3", "phi3", "lfm2", "stablelm"]


def exported(bundle, family):
    return bundle(family) if family in FAMILIES else bundle(family, target="onnxruntime")


def of_layers(path):
    """Gemma 3n also mixes streams by their magnitudes, and sparsifies by a deviation. Neither is a norm."""
    others = r"sampler/" + (r"|model(\.layers\.0\.mlp)?/(Pow|ReduceMean|Sqrt)_" if "gemma3n" in str(path) else "")
    return operators(path, lambda node: not re.match(others, node.name))


@pytest.mark.parametrize("family", [*FAMILIES, *SIMILAR])
def test_the_native_graph_is_one_chain_and_the_sampler(bundle, family):
    found = operators(exported(bundle, family) / "model.native.onnx")
    assert {name: count for name, count in found.items() if "native" not in name} == {"Chain": 1, "Sampler": 1}
    assert found["native norm"] and found["native attention"]


@pytest.mark.parametrize("family", PLAIN)
def test_a_plain_family_needs_no_small_operations_in_its_layers(bundle, family):
    found = operators(bundle(family) / "model.native.onnx")
    assert (found["native arrange"], found["native gate"], found["native rotate"]) == (0, 0, 0)


@pytest.mark.parametrize("family", [*FAMILIES, *SIMILAR])
def test_onnx_runtime_has_fused_norms_and_rotary_embedding(bundle, family):
    found = of_layers(exported(bundle, family) / "model.onnxruntime.onnx")
    assert not found.keys() & (STOCK_NORM | STOCK_ROTARY)
    assert found.keys() & FUSED_NORM


@pytest.mark.parametrize("family", FAMILIES)
def test_onnx_runtime_attends_by_live_length_wherever_its_kernel_can(bundle, checkpoint, family):
    config = transformers.AutoConfig.from_pretrained(checkpoint(family)).get_text_config()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    layers = sum(kind in ("full_attention", "sliding_attention", "attention") for kind in kinds)  # it has no chunks
    has_kernel = family != "llama-dynamic-rope"  # whose heads are not a multiple of 8 wide
    assert operators(bundle(family) / "model.onnxruntime.onnx")["GroupQueryAttention"] == layers * has_kernel


@pytest.mark.parametrize("family", ["llama", "llama3-rope", "gemma3", "stablelm"])
def test_projections_are_packed_and_the_last_layer_sees_only_the_sampled_positions(bundle, family):
    graph = ir.load(bundle(family) / "model.onnxruntime.onnx").graph
    products = [node for node in graph if node.op_type == "FusedMatMul"]
    assert len(products) == 4 * operators(bundle(family) / "model.onnxruntime.onnx")["GroupQueryAttention"] + 1
    assert [str(node.outputs[0].shape[1]) == "sequence_length" for node in products[-5:]] == [True] + [False] * 4


def test_onnx_runtime_sums_residuals_in_its_norms_and_updates_the_history_in_place(bundle):
    found = operators(bundle("llama") / "model.onnxruntime.onnx")
    assert (found["SkipSimplifiedLayerNormalization"], found["SimplifiedLayerNormalization"]) == (8, 1)
    assert (found["ScatterND"], found["ScatterElements"]) == (3, 0)
    assert found.total() < operators(bundle("llama") / "model.onnx").total() - 40  # the rest is inside an `If`


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("mixtral", {"native experts": 8}),
        ("deepseek3", {"native experts": 2}),
        ("llama4", {"native experts": 2}),
        ("gpt-oss", {"native experts": 4}),
        ("lfm2", {"native convolve": 3}),
        ("qwen3.5", {"native convolve": 2, "native recur": 2}),
        ("qwen3-next", {"native convolve": 2, "native recur": 2, "native experts": 6}),
        ("granite-mamba", {"native convolve": 2, "native recur": 2, "native experts": 6}),
    ],
)
def test_experts_and_recurrences_are_native(bundle, family, expected):
    assert expected.items() <= operators(bundle(family) / "model.native.onnx").items()


def test_layers_that_share_keys_share_a_native_cache(bundle):
    inputs = ir.load(bundle("gemma4") / "model.native.onnx").graph.inputs
    assert sum("_cache_" in value.name for value in inputs) == 4


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("gpt2", {"quantize": "int8"}, (9, 0)),
        ("mixtral", {"quantize": "int4"}, (41, 4)),  # two of attention and eight of experts a layer, but no router
        ("llama", {"quantize": "int4", "calibration": "none", "dtype": "float16", "coarse_head": True}, (17, 0)),
    ],
    ids=["tied and transposed", "experts", "coarse head"],
)
def test_every_quantized_weight_is_found_and_lowered(bundle, family, options, expected):
    found = operators(bundle(family, **options) / "model.onnxruntime.onnx")
    assert (found["MatMulNBits"], found["FusedMatMul"]) == expected


@pytest.mark.parametrize("file", ["model.onnx", "model.onnxruntime.onnx"])
def test_nodes_are_named_after_their_modules(bundle, file):
    graph = ir.load(bundle("llama") / file).graph
    products = [node.name for node in graph if node.op_type.endswith("MatMul")]
    for path in [*(f"model.layers.{layer}.mlp.down_proj" for layer in range(4)), "lm_head"]:
        assert len([name for name in products if name.startswith(f"{path}/")]) == 1
    assert [node.name for node in graph if not re.match(r"(model[./]|lm_head/|step/|sampler/)", node.name)] == []

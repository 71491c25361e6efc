"""How many times each pass fires for each family. A fusion that stops matching costs speed and changes no token."""

import re

import onnx_ir as ir
import pytest

from qsample.exporter.passes import counts_of
from tests.checkpoints import FAMILIES

PASSES = ["mark_linears", "pack_linears", "gather_early", "fuse_norms", "fuse_residuals", "fuse_attention"]
# Most have four layers of seven projections and two norms, and then a norm and a head.
COUNTS = {
    "llama": [29, 8, 4, 9, 8, 4],
    "llama3-rope": [29, 8, 0, 9, 8, 4],  # a product before its bias has no recorded shape, so nothing moves past it
    "llama-dynamic-rope": [29, 8, 4, 9, 8, 0],  # the kernel refuses its head size
    "gemma1": [29, 8, 4, 9, 8, 4],
    "gemma2": [29, 8, 4, 17, 8, 4],
    "gemma3": [29, 8, 4, 25, 8, 4],
    "gemma3-multimodal": [29, 8, 4, 25, 8, 4],
    "gemma4": [34, 6, 6, 0, 0, 4],  # its norms take a power of -0.5 in place of a root
    "mistral": [29, 8, 4, 9, 8, 4],
    "mixtral": [53, 4, 0, 9, 8, 4],
    "qwen2": [29, 8, 4, 9, 8, 4],
    "qwen3": [29, 8, 4, 17, 8, 4],
    "phi3": [17, 0, 3, 9, 8, 4],  # the checkpoint has them packed
    "deepseek3": [26, 4, 3, 9, 4, 2],
    "gpt2": [9, 0, 0, 0, 0, 2],
    "lfm2": [23, 5, 3, 11, 8, 1],
    "qwen3.5": [24, 6, 4, 11, 6, 1],
    "qwen3-next": [50, 6, 0, 11, 6, 1],
    "granite-mamba": [42, 1, 2, 7, 6, 1],
    "gpt-oss": [27, 2, 0, 5, 4, 2],
    "llama4": [24, 4, 0, 5, 4, 1],  # the kernel has no chunked attention
    "mistral3": [15, 4, 4, 5, 4, 2],
    "stablelm": [15, 4, 4, 0, 0, 2],
    "falcon": [9, 1, 3, 0, 0, 2],
}
NATIVE_PASSES = [
    "pack_biases",
    "attend_natively",
    "project_natively",
    "normalize_natively",
    "add_natively",
    "chain_steps",
]
# Two chains are the fewest: stock nodes pick the positions to sample. A scaled embedding makes a third.
NATIVE_COUNTS = dict.fromkeys(FAMILIES, (0, 4, 17, 9, 8, 2)) | {
    "llama3-rope": (8, 4, 17, 9, 8, 2),
    "qwen2": (4, 4, 17, 9, 8, 2),
    "gemma1": (0, 4, 17, 9, 8, 3),
    **dict.fromkeys(["gemma2", "gemma3", "gemma3-multimodal"], (0, 4, 17, 17, 8, 3)),
    "gemma4": (0, 4, 26, 0, 12, 32),
    "mixtral": (0, 4, 13, 9, 8, 14),
    "deepseek3": (0, 2, 14, 9, 5, 14),
    "gpt2": (0, 2, 9, 0, 7, 18),
    "lfm2": (0, 1, 17, 9, 8, 2),
    "qwen3.5": (2, 1, 13, 11, 6, 19),
    "qwen3-next": (0, 1, 16, 11, 6, 32),
    "granite-mamba": (0, 1, 16, 7, 9, 24),
    "gpt-oss": (2, 2, 7, 5, 6, 12),
    "llama4": (0, 2, 9, 5, 4, 7),
    "mistral3": (0, 2, 9, 5, 4, 5),
    "stablelm": (2, 2, 9, 0, 4, 8),
    "falcon": (0, 2, 8, 0, 4, 8),
}
RARE_PASSES = ["convolve_natively", "recur_natively", "route_natively", "share_caches"]
RARE_COUNTS = {
    "gemma4": [0, 0, 0, 4],
    "mixtral": [0, 0, 8, 0],
    **{family: [0, 0, 2, 0] for family in ("deepseek3", "llama4")},
    "gpt-oss": [0, 0, 4, 0],
    "lfm2": [3, 0, 0, 0],
    "qwen3.5": [2, 2, 0, 0],
    **{family: [2, 2, 6, 0] for family in ("qwen3-next", "granite-mamba")},
}


def counts(folder, file="model.onnxruntime.onnx"):
    return counts_of(ir.load(folder / file))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_pass_fires_as_often_as_the_family_allows(bundle, family):
    tuned, portable = counts(bundle(family)), counts(bundle(family), "model.onnx")
    assert {name: tuned[name] for name in PASSES} == dict(zip(PASSES, COUNTS[family], strict=True))
    assert portable["spell_out_attention"] == tuned["fuse_attention"] + tuned["spell_out_attention"]
    assert portable["lower_to_matmul"] == tuned["lower_to_fused_matmul"] > 0
    assert (tuned["update_state_in_place"], tuned["sink_into_subgraphs"] > 40, tuned["tidy"] > 100) == (3, True, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_so_does_each_native_one(bundle, family):
    found = counts(bundle(family), "model.native.onnx")
    assert tuple(found[name] for name in NATIVE_PASSES) == NATIVE_COUNTS[family]
    assert [found[name] for name in RARE_PASSES] == RARE_COUNTS.get(family, [0] * 4)
    assert counts(bundle(family))["route_by_rows"] == found["route_natively"]


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("gpt2", {"quantize": "int8"}, {"mark_quantized": 9, "lower_to_nbits": 10, "lower_to_fused_matmul": 0}),
        (
            "mixtral",  # 16 projections of attention, 32 of experts, the table and the head. Routers stay as they are.
            {"quantize": "int4", "tune": "throughput"},
            {"mark_quantized": 50, "lower_to_integers": 21, "lower_to_nbits": 21, "lower_to_fused_matmul": 4},
        ),
        (
            "llama",
            {"quantize": "int4", "calibration": "none", "dtype": "float16", "coarse_head": True},
            {"mark_quantized": 29, "coarsen_head": 1, "lower_to_nbits": 19, "fuse_norms": 9},
        ),
    ],
    ids=["tied and transposed", "experts", "coarse head"],
)
def test_every_quantized_weight_is_found_and_lowered(bundle, family, options, expected):
    found = counts(bundle(family, **options))
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("file", ["model.onnx", "model.onnxruntime.onnx"])
def test_nodes_are_named_after_their_modules(bundle, file):
    graph = ir.load(bundle("llama") / file).graph
    products = [node.name for node in graph if node.op_type.endswith("MatMul")]
    for path in [*(f"model.layers.{layer}.mlp.down_proj" for layer in range(4)), "lm_head"]:
        assert len([name for name in products if name.startswith(f"{path}/")]) == 1
    assert [node.name for node in graph if not re.match(r"(model[./]|lm_head/|step/|sampler/)", node.name)] == []

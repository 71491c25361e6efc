"""What both NVIDIA targets fuse, for every family."""

import onnx_ir as ir
import pytest

from tests.backends.decoders import decoders  # noqa: F401
from tests.checkpoints import FAMILIES
from tests.exporter.test_passes import FUSED_NORM, STOCK_NORM, STOCK_ROTARY
from tests.graph import operators

WITHOUT_ROTARY = ("gpt2", "granite-mamba")


@pytest.mark.parametrize("family", FAMILIES)
def test_norms_and_rotary_embeddings_are_fused(decoders, family):  # noqa: F811
    tensorrt, cuda = (operators(decoders(family) / name) for name in ("tensorrt.onnx", "cuda.onnx"))
    assert not (tensorrt + cuda).keys() & (STOCK_NORM | STOCK_ROTARY)
    norms = tensorrt["RMSNormalization"] + tensorrt["LayerNormalization"]
    assert norms == sum(cuda[name] for name in FUSED_NORM) > 0

    nodes = ir.load(decoders(family) / "cuda.onnx").graph
    inside_attention = any(node.attributes.get_int("do_rotary", 0) for node in nodes)
    has_rotary = family not in WITHOUT_ROTARY
    assert bool(tensorrt["RotaryEmbedding"]) == bool(cuda["RotaryEmbedding"] or inside_attention) == has_rotary

"""What TensorRT-RTX makes of the tensorrt target, read from its own log. It builds plans with no GPU."""

import json
import re
from collections import defaultdict
from typing import NamedTuple

import onnx_ir as ir
import pytest
import torch
import transformers

from qsample import export
from qsample.backends.tensorrt import plan, plan_builder
from qsample.backends.tensorrt.plan_profiles import PREFILL_ROWS
from qsample.bundle import Bundle
from qsample.bundle.layout import row_bytes
from tests.backends.plans import SLOTS, build_step, compile_
from tests.checkpoints import IDS
from tests.graph import operators

pytestmark = pytest.mark.tensorrt

LAYERS, VOCAB, WIDTH = 4, 65536, 512
# A cache and the head must stand out beside the 8 MB of scratch and the 12 MB of kernels that any plan has.
SIZES = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 512, "num_hidden_layers": LAYERS, **IDS}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 8192, "tie_word_embeddings": True}
FAMILIES = {
    "llama": {"num_key_value_heads": 2, "head_dim": 64},
    "gemma3_text": {"num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}


class Profile(NamedTuple):
    kernels: list[str]  # the log's line for each
    scratch: int

    @property
    def attention(self):
        return [line for line in self.kernels if re.match(r"Name: _gem[mv]_mha", line)]

    @property
    def written(self):
        """The name and shape of each kernel's outputs."""
        outputs = "".join(line.partition("Outputs:")[2] for line in self.kernels)
        return [
            (name, json.loads(shape)) for name, shape in re.findall(r"Name: ([^,]*), Dimensions: (\[.*?])", outputs)
        ]


def build(folder, target):
    """The step's plan, by the builder that `compile` runs. Returns what the log says of prefill and of decode."""
    trt, lines, configure = plan.import_tensorrt(), [], plan_builder._configure
    logger = plan.make_logger(trt)
    keep = type(logger).log
    type(logger).log = lambda self, severity, text: (lines.extend(text.splitlines()), keep(self, severity, text))[1]

    def detailed(*arguments):
        config = configure(*arguments)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        return config

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan_builder, "make_logger", lambda _: logger)
        patch.setattr(plan_builder, "_configure", detailed)
        build_step(folder, target)
    kernels = defaultdict(list)  # a kernel's name has the number of its region, and each profile is one region
    for line in lines:
        if region := re.match(r"Name: [^,]*_myl(\d+)_", line):
            kernels[region[1]].append(line)
    scratch = map(int, re.findall(r"Total Activation Memory: (\d+)", "\n".join(lines)))
    return [Profile(*each) for each in zip(kernels.values(), scratch, strict=True)]


def exported(tmp_path_factory, family, **options):
    folder = tmp_path_factory.mktemp(family)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "checkpoint")
    return export(folder / "checkpoint", folder / "bundle", target="tensorrt", max_context=8192, **options)


def counts(folder):
    found = operators(folder / "model.tensorrt.onnx")
    return [found[name] for name in ("RMSNormalization", "RotaryEmbedding", "Attention", "DequantizeLinear")]


def assert_attends_in_place(folder, tmp_path, by_lengths):
    """`by_lengths` is how many layers have no window."""
    port = Bundle(folder).manifest.signature.state[-1]
    _, kv_heads, capacity, _ = port.shape
    cache, head = SLOTS * row_bytes(port), 2 * VOCAB * WIDTH  # one layer's values, and the dequantized head
    prefill, decode = build(folder, tmp_path / "plan")
    assert len(prefill.attention) == len(decode.attention) == LAYERS
    assert not [shape for _, shape in prefill.written + decode.written if {VOCAB, WIDTH} <= set(shape)]

    assert decode.scratch < min(cache, head) / 2
    assert all("_cache_" in name for name, shape in decode.written if capacity in shape)
    copied = set(re.findall(r"Name: (\w+_cache_\d+)\b", "".join(decode.kernels)))  # to the output
    state = Bundle(folder).manifest.graph_details["tensorrt"].signature.state
    assert copied == {port.name for port in state if port.ring is not None}
    # With a length for each row, and no mask.
    direct = [line for line in decode.attention if "key_cache" in line and f",{capacity}," in line]
    assert len(direct) == by_lengths
    assert all("Datatype: Int32" in line and "Datatype: Bool" not in line for line in direct)

    # Prefill's kernel takes a copy of one layer's keys and values, for each head of each of its rows.
    copy = 2 * PREFILL_ROWS * SIZES["num_attention_heads"] * row_bytes(port) // kv_heads
    assert prefill.scratch < 1.2 * copy < 2 * cache


def test_llama_has_one_attention_kernel_a_layer_and_int4_makes_its_plan_smaller(tmp_path_factory, tmp_path):
    llama = exported(tmp_path_factory, "llama")
    assert Bundle(llama).manifest.options.dtype == "float16"
    assert counts(llama) == [2 * LAYERS + 1, 2 * LAYERS, LAYERS, 0]
    assert_attends_in_place(llama, tmp_path, by_lengths=LAYERS)

    int4 = exported(tmp_path_factory, "llama", quantize="int4", calibration="none")
    assert counts(int4)[-1] == 4 * LAYERS + 2
    dequantizers = [node for node in ir.load(int4 / "model.tensorrt.onnx").graph if node.op_type == "DequantizeLinear"]
    schemes = {(node.inputs[0].dtype.name, node.attributes.get_int("block_size")) for node in dequantizers}
    assert schemes == {("INT4", 64), ("INT8", None)}
    result = compile_(int4)
    assert result.exit_code == 0, result.stderr
    whole, small, dense = (
        p.stat().st_size for p in (tmp_path / "plan", int4 / "model.plan", int4 / "model.plan.dense")
    )
    assert small + dense < 0.7 * (whole + dense)  # the dense graph has no weights, so both have the same
    assert "quantize only to int8" in compile_(int4, "--turing").stderr


def test_gemma_3_has_one_attention_kernel_a_layer_and_dequantizes_no_matrix(tmp_path_factory, tmp_path):
    folder = exported(tmp_path_factory, "gemma3_text", quantize="int4", calibration="none")
    assert Bundle(folder).manifest.options.dtype == "bfloat16"
    assert counts(folder) == [6 * LAYERS + 1, 2 * LAYERS, LAYERS, 4 * LAYERS + 2]
    assert_attends_in_place(folder, tmp_path, by_lengths=LAYERS // 2)
    assert "Turing has no bfloat16" in compile_(folder, "--turing").stderr

"""Each format is read as its makers' own tool reads it, and whatever is not understood is refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from qsample import QsampleError, export
from qsample.exporter import source
from qsample.store.checkpoint import find
from qsample.verify.checks import LIMITS
from qsample.verify.dequantizing import dequantized
from tests.checkpoints import tiny_model
from tests.quantized.stored import changed, converted, divergence, loaded, logits_of
from tests.quantized.write_checkpoints import WRITERS, WRITTEN

pytestmark = pytest.mark.filterwarnings("ignore:this checkpoint is")
UP = "model.layers.0.mlp.up_proj"
# The checkpoints in which some matrices have a form that no target holds, and how many do.
ROUNDED = dict.fromkeys(["gptq-act-order", "bitsandbytes-nf4", "bitsandbytes-fp4", "fp8-blocks", "gguf-qwen2"], 7)
ROUNDED |= dict.fromkeys(["compressed-fp8", "compressed-nvfp4", "compressed-mxfp4", "modelopt-fp8"], 7)
ROUNDED |= {"modelopt-nvfp4": 7, "modelopt-int8": 7, "modelopt-int4-awq": 2, "gguf-q4_k_m": 1, "gguf-llama3": 8}


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-6, atol=0)


def independently(folder):
    checkpoint = find(folder)
    return source.load_model(checkpoint, "float32", dequantized(checkpoint))


@pytest.mark.parametrize("name", WRITERS)
def test_a_checkpoint_gives_its_makers_logits_and_keeps_what_a_target_can_hold(name):
    reference = independently(WRITTEN / name)
    assert divergence(name, logits_of(reference)) < 1e-4  # compressed-tensors dequantizes in bfloat16
    model, table, weights = converted(find(WRITTEN / name))
    assert divergence(name, logits_of(model)) < LIMITS["int8"].kl / 10
    assert (weights.rounded, weights.rounded_to) == (ROUNDED.get(name, 0), "int8" if name in ROUNDED else None)
    assert weights.kept + weights.rounded == len({id(each) for each in table.values()}) >= 5
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    assert sum(not torch.equal(ours, theirs) for ours, theirs in pairs) == weights.rounded


@pytest.mark.parametrize(("name", "bits"), [("awq", 4), ("gptq-3-bit", 4), ("gptq-v2", 8), ("gguf-mixtral", 4)])
def test_kept_integers_take_the_fewest_bits(name, bits):
    table = converted(find(WRITTEN / name))[1]
    assert {each.bits for origin, each in table.items() if "proj" in origin.parameter} == {bits}


@pytest.mark.parametrize(
    ("name", "options", "kept", "rounded", "notice"),
    [
        ("gguf-q4_k_m", {}, 7, 1, r"no loss: Q5_0 \(5 matrices\)\. .* slight rounding .*: Q6_K \(1 matrix\)"),
        ("compressed-int8", {}, 7, 0, "rounding of activations or of the cache is not applied"),
        ("awq", {"target": "npu"}, 7, 0, r"no loss: one group a row \(6 matrices\), groups of 64 \(1 matrix\)"),
        ("gptq-v2", {"target": "tensorrt"}, 0, 7, "slight rounding .*: one group a row"),
        ("awq", {"quantize": "fp8"}, 0, 8, "Rounded a second time, by --quantize fp8"),
        ("modelopt-fp8", {"quantize": "fp8"}, 7, 1, r"FP8\. Its rounding of activations"),
        ("gguf-q4_0", {"opset": 18}, 0, 0, "For --opset 18, its weights are first widened to floats"),
        ("gguf-q4_0", {"sparsity": "2:4", "quantize": "int8"}, 0, 8, "For --sparsity"),
    ],
)
def test_one_notice_says_what_is_not_kept(name, options, kept, rounded, notice):
    with pytest.warns(UserWarning, match=notice) as notices:
        _, table, weights = converted(find(WRITTEN / name), **options)
    assert (len(notices), weights.kept, weights.rounded) == (1, kept, rounded)
    assert "target" not in options or all(each.is_symmetric for each in table.values())


@pytest.mark.parametrize(
    ("options", "kept", "rounded"), [({}, 7, 0), ({"quantize": "int4"}, 7, 1), ({"dequantize": True}, 0, 0)]
)
def test_there_is_no_notice_if_nothing_is_lost(options, kept, rounded, recwarn):
    model, _, weights = converted(find(WRITTEN / "awq"), **options)
    assert (weights.kept, weights.rounded, len(recwarn)) == (kept, rounded, 0)
    assert torch.equal(
        model.get_parameter(f"{UP}.weight"), independently(WRITTEN / "awq").get_parameter(f"{UP}.weight")
    )


def test_gptq_as_its_first_tool_wrote_it(tmp_path):
    """It had a file of its own for the settings, any name for the weights, a bias in every layer, and no g_idx."""

    def older(tensors):
        biases = {name.replace("scales", "bias"): 0 * x[0] for name, x in tensors.items() if name.endswith("scales")}
        return {name: x for name, x in tensors.items() if "g_idx" not in name} | biases

    folder = changed("gptq-v1", tmp_path / "old", older)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "desc_act": False}))
    assert_same_weights(loaded(folder), independently(WRITTEN / "gptq-v1"))
    assert_same_weights(loaded(folder), independently(folder))


def test_compressed_tensors_in_activation_order(tmp_path):
    """Earlier releases gave each column's group. Here the groups and their scales are both reversed."""

    def reversed_groups(tensors):
        flipped = {f"{UP}.{end}": tensors[f"{UP}.{end}"].flip(1) for end in ("weight_scale", "weight_zero_point")}
        return tensors | flipped | {f"{UP}.weight_g_idx": 1 - torch.arange(64, dtype=torch.int32) // 32}

    folder = changed("compressed-packed", tmp_path / "ordered", reversed_groups)
    for model in (loaded(folder), independently(folder)):
        assert_same_weights(model, independently(WRITTEN / "compressed-packed"))


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma3-multimodal"])
def test_integers_are_kept_however_transformers_rearranges_them(family, tmp_path):
    """It transposes GPT-2's, stacks and joins experts, and renames a multimodal model's."""
    original = tiny_model(family)
    original.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    original.save_pretrained(tmp_path / "packed")
    del original.config.quantization_config
    original.config.save_pretrained(tmp_path / "plain")
    packed = load_file(tmp_path / "packed" / "model.safetensors")
    plain, names = dict(packed), [x for x in packed if packed[x].ndim == 2 and (".layers." in x or ".h." in x)]
    for name in (name for name in names if "vision" not in name and not name.endswith(".gate.weight")):
        weight = packed[name].T if family == "gpt2" else packed[name]
        largest = weight.abs().amax(1)
        packed[name] = (weight * 127 / largest[:, None]).round().to(torch.int8).contiguous()
        packed[name.replace(".weight", ".SCB")] = largest
        weight = packed[name] * (largest[:, None] / 127)
        plain[name] = (weight.T if family == "gpt2" else weight).contiguous()
    save_file(packed, tmp_path / "packed" / "model.safetensors")
    save_file(plain, tmp_path / "plain" / "model.safetensors")
    model, _, weights = converted(find(tmp_path / "packed"))
    assert (weights.kept, weights.rounded) == ({"gpt2": 8, "mixtral": 48, "gemma3-multimodal": 28}[family], 0)
    assert_same_weights(model, loaded(tmp_path / "plain"))


def test_fp8_blocks_may_overhang_a_matrix(tmp_path):
    def coarser(tensors):
        scales = {x: tensors[x] for x in tensors if x.endswith("scale_inv")}
        grids = {x: [-(-size * 32 // 48) for size in scale.shape] for x, scale in scales.items()}
        return tensors | {
            x: 1 + torch.arange(rows * columns).view(rows, columns).float() for x, (rows, columns) in grids.items()
        }

    folder = changed("fp8-blocks", tmp_path / "ragged", coarser, weight_block_size=[48, 48])
    values = load_file(folder / "model.safetensors")[f"{UP}.weight"].float()
    expected = values * (1 + torch.arange(256)[:, None] // 48 * 2 + torch.arange(64) // 48)
    for model in (loaded(folder), independently(folder)):
        assert torch.equal(model.get_parameter(f"{UP}.weight"), expected)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "hqq"}, "quant_method 'hqq'"),
        ("awq", {"version": "gemv"}, "its version is 'gemv'"),
        ("awq", {"bits": "four"}, r"Expected `int`.*bits"),
        ("gptq-v1", {"checkpoint_format": "marlin"}, "its format is 'marlin'"),
        ("gptq-v1", {"rotation": "hadamard"}, "a rotation"),
        ("compressed-packed", {"format": "marlin-24"}, "its format is 'marlin-24'"),
        ("compressed-packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("compressed-packed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("fp8-blocks", {"expert_dtype": "fp4"}, "its experts are 'fp4'"),
        ("fp8-blocks", {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "quant_algo is 'NVFP4_SVD'"),
        ("fp8-blocks", {"quant_method": "gptq", "bits": 8}, "is stored as F8_E4M3, and it has no scale"),
    ],
)
def test_a_scheme_that_is_not_known_is_refused_by_name(name, settings, message, tmp_path):
    with pytest.raises(QsampleError, match=message):
        export(changed(name, tmp_path / "model", **settings), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq", {"qzeros": None}, "up_proj is not a sound AWQ 4-bit layer: it lacks its qzeros"),
        ("awq", {"lora_A.weight": torch.ones(1)}, "no place for its lora_A.weight"),
        ("awq", {"bias": torch.ones(256)}, r"no place for .*up_proj\.bias"),
        ("awq", {"scales": torch.ones(3, 256)}, "up_proj is not a sound"),
        ("gptq-v1", {"g_idx": torch.full([64], -1)}, "its g_idx"),
        ("gptq-v1", {"qweight": torch.ones(8, 256)}, "its qweight is stored as torch.float32"),
        ("compressed-int8", {"weight_scale": None}, "is stored as I8"),
        ("compressed-int8", {"weight": torch.ones(256, 64)}, "its weight is stored as torch.float32"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "lacks its weight_scale_2"),
        ("bitsandbytes-fp4", {"weight.absmax": torch.ones(3)}, "3 scales for 16384 values"),
        ("fp8-blocks", {"weight": torch.ones(256, 32).to(torch.float8_e4m3fn)}, r"has the shape \[256, 32\]"),
    ],
)
def test_a_damaged_layer_is_named(name, change, message, tmp_path):
    def damage(tensors):
        edited = tensors | {f"{UP}.{end}": x for end, x in change.items()}
        return {key: x for key, x in edited.items() if x is not None}

    with pytest.raises(QsampleError, match=message):
        loaded(changed(name, tmp_path / "model", damage))


def test_a_file_that_is_cut_short_is_named(tmp_path):
    path = changed("awq", tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(QsampleError, match=r"model\.safetensors, which is missing, damaged or cut short"):
        export(path.parent, tmp_path / "out")

"""A tensor that belongs to a layer in use is never just left over."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from qsample import QsampleError, export
from qsample.exporter import source
from qsample.store import checkpoint as checkpoints
from tests.verify.test_verify import verify


def changed(folder, place, change):
    path = shutil.copytree(folder, place) / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})
    return place


def in_fp8(tensors):
    """As NVIDIA's Model Optimizer writes them."""
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    return tensors


def test_fp8_weights_that_nothing_describes_are_refused_by_export_and_by_verify(checkpoint, bundle, tmp_path):
    folder = changed(checkpoint("llama"), tmp_path / "fp8", in_fp8)
    with pytest.raises(QsampleError, match=r"quantized in a way .*proj\.weight is stored as F8_E4M3"):
        export(folder, tmp_path / "out")
    result = verify(bundle("llama"), "--source", folder)
    assert (result.exit_code, "quantized in a way" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("family", "beside", "name"),
    [
        ("llama", "q_proj.weight", "q_proj.weight_scale"),
        ("llama", "q_proj.weight", "q_proj.bias"),
        ("llama", "q_proj.weight", "q_norm.weight"),
        ("llama", "q_proj.weight", "q_proj.lora_A.weight"),
        ("llama", "model.embed_tokens.weight", "lm_head.bias"),
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", "h.0.mlp.c_fc.scale"),
        ("mixtral", "experts.0.w1.weight", "experts.0.w1.input_scale"),
        ("deepseek3", "0.self_attn.o_proj.weight", "0.self_attn.o_proj.weight_scale_inv"),
        ("gemma3-multimodal", "down_proj.weight", "down_proj.weight_scale"),
        ("mistral3", "o_proj.weight", "o_proj.weight_scale"),
        ("llama4", "o_proj.weight", "o_proj.weight_scale"),
    ],
)
def test_a_tensor_that_a_layer_has_no_place_for_is_refused(checkpoint, tmp_path, family, beside, name):
    def add(tensors):
        neighbour = next(key for key in sorted(tensors) if key.endswith(beside) and "vision" not in key)
        return tensors | {neighbour.removesuffix(beside) + name: torch.ones(1)}

    folder = changed(checkpoint(family), tmp_path / "model", add)
    with pytest.raises(QsampleError, match=f"no place for .*{name.rpartition('.')[2]}"):
        source.load_model(checkpoints.find(folder), "float32")


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "v_head.summary.weight"),
        ("llama", "model.layers.4.eh_proj.weight"),
        ("gemma3-multimodal", "multi_modal_projector.scale"),
    ],
)
def test_a_tensor_outside_the_layers_that_run_is_only_named(checkpoint, tmp_path, family, name):
    folder = changed(checkpoint(family), tmp_path / "model", lambda tensors: tensors | {name: torch.ones(1)})
    with pytest.warns(UserWarning, match=f"not used, such as .*{name}"):
        source.load_model(checkpoints.find(folder), "float32")


def test_the_masks_of_an_older_checkpoint_are_not_weights(checkpoint, tmp_path, recwarn):
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8), "transformer.h.0.attn.masked_bias": torch.ones(1)}
    folder = changed(checkpoint("gpt2"), tmp_path / "model", lambda tensors: tensors | masks)
    source.load_model(checkpoints.find(folder), "float32")
    assert [str(warning.message) for warning in recwarn if "not used" in str(warning.message)] == []

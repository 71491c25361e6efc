"""Write a checkpoint as a GGUF file for llama.cpp, with no tokenizer."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from qsample.errors import QsampleError
from qsample.store.checkpoint import Checkpoint

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gemma3_text": gguf.MODEL_ARCH.GEMMA3, "lfm2": gguf.MODEL_ARCH.LFM2}
_KINDS = gguf.GGMLQuantizationType
# The type of the projections, and that of the embedding and the head, which llama.cpp's Q4_0 also keeps more precise.
FORMATS = {"float32": (_KINDS.F32, _KINDS.F32), "int8": (_KINDS.Q8_0, _KINDS.Q8_0), "int4": (_KINDS.Q4_0, _KINDS.Q8_0)}
BLOCK = 32


def write_gguf(checkpoint: Checkpoint, precision: str, path: Path) -> None:
    if checkpoint.model_type not in ARCHITECTURES or precision not in FORMATS:
        raise QsampleError(f"the benchmark writes no GGUF for {checkpoint.model_type} in {precision}")
    architecture = ARCHITECTURES[checkpoint.model_type]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _describe(writer, config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = _as_llama_cpp_expects(name, parameter.detach().numpy(), config)
        kind = FORMATS[precision][".layers." not in name]
        if weight.ndim == 1 or weight.shape[1] % BLOCK:
            kind = _KINDS.F32
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(str(theirs), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "lfm2":
        writer.add_head_count_kv([config.num_key_value_heads * (kind != "conv") for kind in config.layer_types])
        writer.add_shortconv_l_cache(config.conv_L_cache)
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    # Rotary scaling is left out: it changes the angles and not the work.
    writer.add_rope_freq_base(config.rope_parameters.get("full_attention", config.rope_parameters)["rope_theta"])
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)


def _as_llama_cpp_expects(name: str, weight: np.ndarray, config: Any) -> np.ndarray:
    if config.model_type == "lfm2":
        return weight[:, 0] if weight.ndim == 3 else weight
    if config.model_type == "gemma3_text":
        return weight + 1 if name.endswith("norm.weight") else weight  # Gemma stores a norm's scale less one
    if ".q_proj." in name or ".k_proj." in name:
        # transformers rotates a head's two halves against each other, and llama.cpp rotates neighbours.
        order = np.arange(len(weight)).reshape(-1, 2, config.head_dim // 2).transpose(0, 2, 1).ravel()
        return weight[order]
    return weight

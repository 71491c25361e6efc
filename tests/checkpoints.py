"""Tiny seeded checkpoints, built from transformers' config classes."""

import itertools
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 320  # wider than the tokenizer, and than the sampler's shortlist
SPECIAL = ["<pad>", "<eos>", "<bos>", "<turn>"]
NUM_VALID = len(SPECIAL) + 256
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    **IDS,
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
LONG = {"short_factor": [1.0, 1.5] * 4, "long_factor": [4.0] * 8, "original_max_position_embeddings": 64}
ROOMY = {"max_position_embeddings": 640}  # for several chunks
TWO_KINDS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
PER_LAYER = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 16}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS["shared_expert_intermediate_size"] = 32
DELTA = {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "num_hidden_layers": 3}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
DELTA["head_dim"] = 16


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **values}}


FAMILIES = {
    "llama": ("llama", {**ROOMY, "tie_word_embeddings": True}),
    "llama3-rope": ("llama", {"attention_bias": True, "mlp_bias": True, **rope("llama3", **LLAMA3)}),
    "llama-dynamic-rope": ("llama", {"head_dim": 20, **rope("dynamic", factor=2.0)}),
    "gemma1": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **MIXED}),
    "gemma3": ("gemma3_text", {"head_dim": 32, "num_key_value_heads": 1, "query_pre_attn_scalar": 24, **MIXED}),
    "gemma3-multimodal": ("gemma3", {"head_dim": 16, **MIXED}),
    "gemma4": (
        "gemma4_text",
        {"head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 5.0, **MIXED}
        | PER_LAYER,
    ),
    "mistral": ("mistral", {"sliding_window": 4, **rope("linear", factor=2.0)}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen3": ("qwen3", {"head_dim": 32, **rope("yarn", factor=4.0, original_max_position_embeddings=16)}),
    "phi3": (
        "phi3",
        {"sliding_window": 4, "max_position_embeddings": 256, "original_max_position_embeddings": 64}
        | rope("longrope", **LONG),
    ),
    "deepseek3": (
        "deepseek_v3",
        {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
        | {"v_head_dim": 16, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32, "first_k_dense_replace": 1, "num_hidden_layers": 3},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 2}),
    "lfm2": ("lfm2", {"full_attn_idxs": [2], "conv_bias": True, "block_auto_adjust_ff_dim": False, **ROOMY}),
    "qwen3.5": ("qwen3_5", DELTA | ROOMY | rope("default", mrope_section=[2, 1, 1], partial_rotary_factor=0.5)),
    "qwen3-next": ("qwen3_next", DELTA | QWEN_EXPERTS),
    "granite-mamba": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "mamba", "attention"], "num_hidden_layers": 3, "mamba_n_heads": 8, "mamba_d_state": 8}
        | {"mamba_n_groups": 2, "mamba_chunk_size": 16, "num_local_experts": 4, "shared_intermediate_size": 32}
        | {"intermediate_size": 32, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "swiglu_limit": 2.0}
        | {
            "sliding_window": 4,
            "num_hidden_layers": 2,
            **rope("yarn", factor=4.0, original_max_position_embeddings=16),
        },
    ),
    "llama4": (
        "llama4",
        {"head_dim": 16, "num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 64, "floor_scale": 8}
        | {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "moe_layers": [1], "num_hidden_layers": 2},
    ),
    "mistral3": (
        "mistral3",
        {"model_type": "ministral3", "head_dim": 16, "num_hidden_layers": 2}
        | rope("yarn", factor=4.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.1),
    ),
    "stablelm": ("stablelm", {"use_qkv_bias": True, "num_hidden_layers": 2}),
    "falcon": ("falcon", {"num_hidden_layers": 2}),
}
HYBRIDS = ["lfm2", "qwen3.5", "qwen3-next", "granite-mamba"]
NEWER = [*HYBRIDS, "gpt-oss", "llama4", "mistral3", "stablelm", "falcon"]
# With a context of many rings. The last two layers of the first share the keys of the others.
LONG_CONTEXT = {"max_position_embeddings": 2048}
LONG_MODELS = {
    "long-gemma4": ("gemma4_text", FAMILIES["gemma4"][1] | LONG_CONTEXT | {"sliding_window": 40}),
    "long-llama4": ("llama4_text", FAMILIES["llama4"][1] | LONG_CONTEXT | {"attention_chunk_size": 48}),
    "long-qwen2": ("qwen2", FAMILIES["qwen2"][1] | LONG_CONTEXT | TWO_KINDS | {"num_hidden_layers": 2}),
}
# These need nothing that those above lack. Each is exported, which checks it, and no more.
SIMILAR = {
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    "olmo2": {},
    "olmo3": TWO_KINDS,
    "phi": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "starcoder2": {"sliding_window": 4},
    "cohere2": TWO_KINDS,
    "exaone4": TWO_KINDS,
    "glm4": {"head_dim": 16},
    "ministral": {"head_dim": 16, **TWO_KINDS},
    "qwen2_moe": QWEN_EXPERTS,
    "qwen3_moe": QWEN_EXPERTS,
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "laurel_rank": 8, **MIXED, **PER_LAYER}
    | {"head_dim": 16, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "altup_num_inputs": 2},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"head_dim": 16, "global_head_dim": 16, **TWO_KINDS, **PER_LAYER},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "image_size": 32,
}
WITH_TOWERS = {
    "qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4},
    "llama4": {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16, "patch_size": 8},
    "mistral3": {"head_dim": 8},
}

# The scripted model's likeliest next token depends on the last token alone. After the last of a chain comes "z".
PIECES = ["<pad>", "<eos>", "<bos>", "z", "A", "five", "six", "B", "<eos8>", "<eos9>", "x E", "N", "D y", "C", "a"]
PIECES += ["F", "<0xE2>", "<0x82>", "<0xAC>", "!", "G", "H"]
CHAINS = [[4, 5, 9, 6], [7, 10, 11, 12], [15, 16, 17, 18, 19, 1], [20, 8], [21, 1]]


def byte_tokenizer():
    vocabulary = {piece: i for i, piece in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return _wrap(core)


def _wrap(core):
    tokens = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **tokens)


def loader(config):
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and config.model_type not in WITH_TOWERS
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText


def tiny_model(name):
    kind, overrides = (FAMILIES | LONG_MODELS).get(name) or (name, {"num_hidden_layers": 2} | SIMILAR.get(name, {}))
    settings = SMALL | overrides
    if kind == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4, **IDS}
    elif kind in WITH_TOWERS:
        settings = {"text_config": settings, "vision_config": VISION | WITH_TOWERS[kind]}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = loader(config).from_config(config)
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            if parameter.ndim == 1 or path.endswith("_bias"):  # they start out neutral, which would hide a dropped one
                parameter.add_(torch.randn_like(parameter) * 0.2)
            if path.endswith("A_log"):  # or the state would fade within a token or two
                parameter.uniform_(-5, 0)
    return model.eval()


def save(name, folder):
    if name == "scripted":
        return _save_scripted(folder)
    if name.startswith("whisper"):
        return _save_whisper(folder, is_multilingual=name == "whisper")
    tiny_model(name).save_pretrained(folder, max_shard_size="300KB" if name.startswith("qwen") else "1GB")
    byte_tokenizer().save_pretrained(folder)
    if name == "deepseek3":
        _make_last_layer_mtp(folder)
    return folder


def _make_last_layer_mtp(folder):
    """DeepSeek stores its multi-token-prediction head as one more layer, with a few weights of its own."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config["num_hidden_layers"] -= 1
    layer, width = f"model.layers.{config['num_hidden_layers']}", config["hidden_size"]
    tensors |= {
        f"{layer}.{norm}.weight": 1 + 0.2 * torch.randn(width) for norm in ("enorm", "hnorm", "shared_head.norm")
    }
    tensors[f"{layer}.eh_proj.weight"] = 0.15 * torch.randn(width, 2 * width)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def _save_whisper(folder, is_multilingual):
    """256 bytes, Whisper's special tokens in their order with three languages, and 1,501 timestamps."""
    names = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev nospeech notimestamps"
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([f"<|{name}|>" for name in names.split()])
    sizes = {"layers": 2 if is_multilingual else 1, "attention_heads": 2, "ffn_dim": 64}
    settings = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {"pad_token_id": 256, "eos_token_id": 256, "bos_token_id": 256, "decoder_start_token_id": 257}
    config = transformers.WhisperConfig(
        vocab_size=267 + 1501, d_model=32, max_target_positions=64, init_std=0.3, **settings
    )
    torch.manual_seed(0)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    rules = {"suppress_tokens": [*range(0, 256, 3), 257], "begin_suppress_tokens": [*range(1, 200), 256]}
    rules |= {"max_initial_timestamp_index": 50, "is_multilingual": is_multilingual, "no_timestamps_token_id": 266}
    (folder / "generation_config.json").write_text(json.dumps(rules | {"eos_token_id": 256}))
    return folder


def _save_scripted(folder):
    size = len(PIECES)
    config = transformers.LlamaConfig(**SMALL | {"vocab_size": size, "num_hidden_layers": 2})
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for parameter in model.model.layers.parameters():
        parameter.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size, config.hidden_size))
    model.lm_head.weight.zero_()[PIECES.index("z")] = 1
    for chain in CHAINS:
        for token, following in itertools.pairwise(chain):
            model.lm_head.weight[following, token] = 2
    model.model.embed_tokens.weight[PIECES.index("C")] = float("nan")  # beyond the ids that the export checks
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 8, 9], "do_sample": False}))
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(PIECES)}, unk_token="<pad>"))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(PIECES[:3])
    _wrap(core).save_pretrained(folder)
    return folder

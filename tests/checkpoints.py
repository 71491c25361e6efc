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


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **values}}


FAMILIES = {
    "llama": ("llama", {"max_position_embeddings": 640, "tie_word_embeddings": True}),
    "llama3-rope": ("llama", {"attention_bias": True, "mlp_bias": True, **rope("llama3", **LLAMA3)}),
    "llama-dynamic-rope": ("llama", {"head_dim": 20, **rope("dynamic", factor=2.0)}),
    "gemma1": ("gemma", {"head_dim": 16}),
    "gemma2": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, **MIXED}),
    "gemma3": ("gemma3_text", {"head_dim": 32, "num_key_value_heads": 1, "query_pre_attn_scalar": 24, **MIXED}),
    "gemma3-multimodal": ("gemma3", {"head_dim": 16, **MIXED}),
    "gemma4": (
        "gemma4_text",
        {"head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 5.0, **MIXED}
        | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 16},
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
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "image_size": 32,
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


def tiny_model(name):
    kind, overrides = FAMILIES.get(name, (name, {}))
    settings = SMALL | overrides
    if kind == "gemma3":
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4, **IDS}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start out neutral, which would hide a dropped one
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def save(name, folder):
    if name == "scripted":
        return _save_scripted(folder)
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


def _save_scripted(folder):
    size = len(PIECES)
    config = transformers.LlamaConfig(**SMALL | {"vocab_size": size, "num_hidden_layers": 1})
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

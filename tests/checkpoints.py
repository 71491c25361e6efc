"""Tiny seeded checkpoints, built from transformers' config classes."""

import itertools
import json

import torch
import transformers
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
FAMILIES = {
    "llama": ("llama", {"max_position_embeddings": 640, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", {"head_dim": 32, "num_key_value_heads": 1, "query_pre_attn_scalar": 24, **MIXED}),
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
    kind, overrides = FAMILIES[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SMALL | overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start out neutral, which would hide a dropped one
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def save(name, folder):
    if name == "scripted":
        return _save_scripted(folder)
    tiny_model(name).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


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
    model.model.embed_tokens.weight[PIECES.index("C")] = float("nan")
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 8, 9], "do_sample": False}))
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(PIECES)}, unk_token="<pad>"))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    core.add_special_tokens(PIECES[:3])
    _wrap(core).save_pretrained(folder)
    return folder

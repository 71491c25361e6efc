"""transformers' config for a GGUF file. transformers' own reading of one passes over the scaling of RoPE."""

from typing import Any

import msgspec
import transformers

from qsample.exporter.checkpoints.gguf.tensors import ROPE_FACTORS, floats
from qsample.exporter.checkpoints.gguf.tokenizer import end_tokens
from qsample.store.gguf.header import Header

_REQUIRED: Any = object()
# Keys that repeat what the tensors show, or that say nothing of what is computed.
_HARMLESS = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "tensor_data_layout"}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}  # the only size whose attention is not scaled by its heads' size


class _Settings:
    """The metadata that belongs to the file's architecture. It notes which keys have been read."""

    def __init__(self, header: Header) -> None:
        self.prefix = prefix = f"{header.architecture}."
        self._values = {key.removeprefix(prefix): x for key, x in header.metadata.items() if key.startswith(prefix)}
        # Some converters write a zero for whatever a model does not have. Google's describe an absent tower.
        self.unread = {key for key, x in self._values.items() if key not in _HARMLESS and (x != 0 or x is False)}
        self.unread -= {key for key in self.unread if key.startswith(("mm.", "vision."))}

    def take(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise ValueError(f"it lacks {self.prefix}{key}")
            return default
        try:
            value = msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            raise ValueError(f"{self.prefix}{key}: {error}") from error
        if kind in (int, float) and not value >= (1 if kind is int and default is _REQUIRED else 0):
            raise ValueError(f"{self.prefix}{key} is {value}")
        return value


def read_config(header: Header) -> Any:
    """Raises ValueError for a setting that is damaged, or that the config would have no place for."""
    stated, kind = _Settings(header), header.model_type
    if (table := header.tensors.get("token_embd.weight")) is None:
        raise ValueError("it lacks token_embd.weight")
    width, heads = stated.take("embedding_length", int), stated.take("attention.head_count", int)
    layers, context = stated.take("block_count", int), stated.take("context_length", int)
    if layers > len(header.tensors) or table.shape[1:] != (width,):
        raise ValueError("its block_count or its embedding_length is not that of its tensors")
    head = stated.take("attention.key_length", int, width // heads)
    config = {
        "vocab_size": table.shape[0],
        "hidden_size": width,
        "intermediate_size": stated.take("feed_forward_length", int),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": stated.take("attention.head_count_kv", int, heads),
        "head_dim": head,
        "max_position_embeddings": context,
        "rms_norm_eps": stated.take("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": header.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": end_tokens(header) or None,
        "pad_token_id": None,
        "rope_parameters": _rope(header, stated, context, head),
    }
    if kind in ("llama", "qwen3", "qwen3_moe"):
        config["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
    if kind == "llama":
        config["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
    if kind in ("mixtral", "qwen3_moe"):
        config["num_local_experts"] = stated.take("expert_count", int)
        config["num_experts_per_tok"] = stated.take("expert_used_count", int)
    if kind == "qwen3_moe":
        config |= {"moe_intermediate_size": stated.take("expert_feed_forward_length", int), "norm_topk_prob": True}
    if kind == "phi3":
        config["sliding_window"] = stated.take("attention.sliding_window", int, 0) or None
        config["original_max_position_embeddings"] = stated.take("rope.scaling.original_context_length", int, context)
    if kind in _LAYERS_OF_27B:
        config |= _gemma(stated, kind, config)
    if stated.take("attention.causal", bool, True) is False:
        raise ValueError("its attention is not causal")
    if stated.unread:
        raise ValueError(f"it sets {stated.prefix}{min(stated.unread):.80}, which qsample does not apply")
    return transformers.AutoConfig.for_model(kind, **config)


def _rope(header: Header, stated: _Settings, context: int, head: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": stated.take("rope.freq_base", float, 10000.0)}
    if (rotated := stated.take("rope.dimension_count", int, head)) != head:
        if header.model_type != "phi3":
            raise ValueError(f"it rotates {rotated} of each head's {head} columns")
        rope["partial_rotary_factor"] = rotated / head
    factor = stated.take("rope.scaling.factor", float, stated.take("rope.scale_linear", float, 0.0))
    kind = stated.take("rope.scaling.type", str, "linear")
    original = stated.take("rope.scaling.original_context_length", int, context)
    is_scaled = factor not in (0, 1) and kind != "none"
    every, short, long = (floats(header.tensors[x]).tolist() if x in header.tensors else None for x in ROPE_FACTORS)
    if every or short or long:
        if is_scaled or not (every or (short and long)):
            raise ValueError("its factors for RoPE are incomplete, or come with another scaling")
        # Llama 3's scaling is stored as what it divides each frequency by, which is how long RoPE is stated.
        rope |= {"rope_type": "longrope", "short_factor": every or short, "long_factor": every or long}
        rope["original_max_position_embeddings"] = original = context if every else original
        rope |= {"factor": context / original, "attention_factor": stated.take("rope.scaling.attn_factor", float, 1.0)}
    elif is_scaled and kind == "linear":
        rope |= {"rope_type": kind, "factor": factor}
    elif is_scaled and kind == "yarn":
        rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        rope["beta_fast"] = stated.take("rope.scaling.yarn_beta_fast", float, 32.0)
        rope["beta_slow"] = stated.take("rope.scaling.yarn_beta_slow", float, 1.0)
    elif is_scaled:
        raise ValueError(f"its rope.scaling.type is {kind!r:.40}")
    return rope


def _gemma(stated: _Settings, kind: str, config: dict[str, Any]) -> dict[str, Any]:
    """What llama.cpp knows of Gemma 2 and 3 without the file's saying so."""
    layers, is_third = config["num_hidden_layers"], kind == "gemma3_text"
    window = stated.take("attention.sliding_window", int, 0 if is_third else 4096)
    period = (6 if is_third else 2) if window else 1
    is_27b = layers == _LAYERS_OF_27B[kind]
    own = {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)],
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "attn_logit_softcapping": None if is_third else stated.take("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": stated.take("final_logit_softcapping", float, 0.0 if is_third else 30.0) or None,
    }
    if is_third:
        local = {"rope_type": "default", "rope_theta": stated.take("rope.freq_base_swa", float, 10000.0)}
        own["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return own

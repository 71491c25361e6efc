"""Turn transformers' GenerationConfig into SamplingParams. Each field is honoured, cannot matter, or is refused."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from qsample.errors import ParameterError
from qsample.limits import MAX_LIST, MAX_VOCAB
from qsample.params import NEUTRAL_BUILT_IN, TRANSFORMERS_NAMES, SamplingParams, check_int, check_list, unknown_name

Settings = dict[str, Any]
DEFAULT_NEW_TOKENS = 20
FIELDS = tuple(name for name in vars(GenerationConfig()) if not name.startswith("_") and name != "transformers_version")
# The fields that qsample applies, each with transformers' default.
HONOURED: Settings = {
    **dict.fromkeys(("max_length", "max_new_tokens", "min_new_tokens", "stop_strings", "sequence_bias")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "pad_token_id", "bos_token_id", "eos_token_id")),
    "min_length": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
}
# These choose how transformers computes, and not which tokens come.
SPEED_ONLY = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}
_BEAMS_ONLY = ("early_stopping", "renormalize_logits")
# Any other field is refused unless it is None or has one of these values, which change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), (1,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), (0,)),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_scores", "output_logits"), (False,)),
    **dict.fromkeys((*_BEAMS_ONLY, "remove_invalid_values", "token_healing", "is_assistant"), (False,)),
    **dict.fromkeys(("begin_suppress_tokens", "logits_processor", "stopping_criteria"), ([],)),
    "encoder_no_repeat_ngram_size": (0,),
    "synced_gpus": (False,),
}
_ARGUMENTS = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "synced_gpus", "assistant_model"),
    *("streamer", "negative_prompt_ids", "negative_prompt_attention_mask", "custom_generate"),
    *("inputs_embeds", "past_key_values", "position_ids"),
)


def stated(config: Any) -> Settings:
    if config is None:
        return {}
    if not isinstance(config, GenerationConfig):
        raise ParameterError(
            f"generation_config must be a GenerationConfig, got {config!r:.60}", field="generation_config"
        )
    return {name: value for name in FIELDS if (value := getattr(config, name, None)) is not None}


def resolve(model_config: Any, call_config: Any, keywords: Mapping[str, Any]) -> Settings:
    """Merge the keywords over the call's config over the model's. A keyword that is None switches its field off."""
    settings = HONOURED | stated(model_config) | stated(call_config) | dict(keywords)
    for name, value in settings.items():
        if name not in FIELDS and name not in _ARGUMENTS:
            raise ParameterError(
                unknown_name(name, FIELDS, "generation argument"), field=name, code="unknown_parameter"
            )
        if name in HONOURED or name in SPEED_ONLY or (name in _BEAMS_ONLY and settings["num_beams"] in (None, 1)):
            continue
        if value is not None and (hasattr(value, "shape") or value not in _NEUTRAL.get(name, ())):
            raise ParameterError(f"{name} is not supported by qsample, got {value!r:.60}", field=name)
    return settings


def eos_ids(settings: Settings) -> list[int]:
    eos = settings["eos_token_id"]
    eos = eos.tolist() if hasattr(eos, "tolist") else eos
    return [] if eos is None else list(eos) if isinstance(eos, list | tuple) else [eos]


def sampling_params(settings: Settings, width: int) -> SamplingParams:
    """The SamplingParams for prompts padded to `width`. Every field is set, so no default of the bundle applies."""

    def get(name: str, off: Any) -> Any:
        return off if settings[name] is None else settings[name]

    def count(name: str, low: int, off: int) -> int:
        return check_int(name, get(name, off), low, 2**63 - 1)

    if settings["max_new_tokens"] is None and settings["max_length"] is not None:
        most = count("max_length", width + 1, 0) - width
    else:
        most = count("max_new_tokens", 1, DEFAULT_NEW_TOKENS)
    least = count("min_new_tokens", 0, max(count("min_length", 0, 0) - width, 0))
    beams, rows = count("num_beams", 1, 1), count("num_return_sequences", 1, 1)
    sample = get("do_sample", False)
    if not isinstance(sample, bool):
        raise ParameterError(f"do_sample must be True or False, got {sample!r:.60}", field="do_sample")
    if sample and beams > 1:
        raise ParameterError("do_sample cannot be combined with num_beams", field="do_sample")
    if settings["stop_strings"] and beams > 1:
        raise ParameterError("stop_strings cannot be combined with num_beams", field="stop_strings")
    if rows > 1 and not sample and beams == 1:
        raise ParameterError("num_return_sequences above 1 needs do_sample or num_beams", field="num_return_sequences")
    built_in: Settings = NEUTRAL_BUILT_IN | {"typical_p": get("typical_p", 1.0) if sample else 1.0}
    try:
        return SamplingParams(
            temperature=get("temperature", 1.0) if sample else 0,
            top_k=get("top_k", 0) if sample else 0,
            top_p=get("top_p", 1.0) if sample else 1,
            min_p=get("min_p", 0.0) if sample else 0,
            **built_in,
            repetition_penalty=get("repetition_penalty", 1.0),
            presence_penalty=0,
            frequency_penalty=0,
            max_tokens=most,
            min_tokens=min(least, most),
            ignore_eos=True,  # a bundle stops at every EOS that its checkpoint mentions, and transformers at these
            stop_token_ids=eos_ids(settings),
            stop=get("stop_strings", ()),
            logit_bias=_biases(get("sequence_bias", ())),
            bad_words=get("bad_words_ids", ()),
            suppress_tokens=get("suppress_tokens", ()),
            no_repeat_ngram_size=get("no_repeat_ngram_size", 0),
            n=rows,
            num_beams=beams,
            length_penalty=settings["length_penalty"] if beams > 1 else None,
        )
    except ParameterError as error:
        their_name = TRANSFORMERS_NAMES.get(error.field or "")
        if their_name is None:
            raise
        raise ParameterError(f"{their_name}: {error}", field=their_name, code=error.code) from None


def pad_id(settings: Settings) -> int:
    pad = settings["pad_token_id"]
    return check_int("pad_token_id", next(iter(eos_ids(settings)), 0) if pad is None else pad, -MAX_VOCAB, MAX_VOCAB)


def _biases(given: Any) -> dict[int, float]:
    pairs = check_list("sequence_bias", given.items() if isinstance(given, Mapping) else given, MAX_LIST)
    try:
        return {token: bias for (token,), bias in pairs}
    except (TypeError, ValueError):
        message = f"sequence_bias takes only single ids, as in [[[5], -1.0]], got {given!r:.60}"
        raise ParameterError(message, field="sequence_bias") from None

"""Turn a checkpoint's generation settings into a bundle's defaults.

A setting that would change the tokens is applied or refused. The rest are the caller's choice in qsample: how to search
(`num_beams` and its settings), how many outputs to give, and where to cut an output that has not ended (`max_length`,
`max_time`, `forced_eos_token_id`).
"""

from collections.abc import Mapping
from typing import Any

from qsample.errors import ParameterError
from qsample.params import BUILT_IN, DEFAULT_NAMES, SPEECH_NAMES, TRANSFORMERS_NAMES, SamplingParams, in_use
from qsample.params.merging import RULES
from qsample.store.checkpoint import Checkpoint

# The settings that a bundle cannot apply, each with the value that changes nothing.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "force_words_ids", "constraints", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
# transformers itself applies these only with `do_sample`.
_FILTERS_NOT_APPLIED: dict[str, Any] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_IN_A_SPEECH_GRAPH = ("suppress_tokens", "begin_suppress_tokens")
_SPLITS = "split_special_tokens"  # a setting of the tokenizer's, which would change a prompt's ids


def checkpoint_defaults(
    stated: Mapping[str, Any], checkpoint: Checkpoint, vocab_size: int, tokenizer: Any
) -> dict[str, Any]:
    """A bundle's defaults for SamplingParams: the recipe's, over those that the checkpoint states."""
    ignored = [*checkpoint.recipe.ignored_settings, *(_IN_A_SPEECH_GRAPH if checkpoint.is_speech else ())]
    stated = {name: value for name, value in stated.items() if name not in ignored and value not in (None, [], {})}
    if getattr(tokenizer, _SPLITS, False) and _SPLITS not in ignored:
        raise _refusal([_SPLITS], "tokenizer_config.json")
    neutral = _NOT_APPLIED | (_FILTERS_NOT_APPLIED if stated.get("do_sample") is True else {})
    if refused := [name for name, value in neutral.items() if stated.get(name, value) != value]:
        raise _refusal(refused)

    theirs = {name: TRANSFORMERS_NAMES.get(name, name) for name in (*DEFAULT_NAMES, *RULES)}
    defaults = {name: stated[key] for name, key in theirs.items() if key in stated}
    if stated.get("do_sample") is not True:  # and so transformers does not apply it
        defaults.pop("typical_p", None)
    if stated.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if "logit_bias" in defaults:
        try:
            defaults["logit_bias"] = {token: bias for (token,), bias in defaults["logit_bias"]}
        except (TypeError, ValueError):  # it biases a run of several tokens
            raise _refusal([theirs["logit_bias"]]) from None
    defaults |= checkpoint.recipe.defaults
    params = SamplingParams(**defaults)
    if checkpoint.is_speech and (used := in_use(params)):
        raise _refusal([BUILT_IN[name][0] for name in used])
    rules = _rules(params, vocab_size)
    for name in rules:
        if (checkpoint.is_speech and name not in SPEECH_NAMES) or (name == "stop" and tokenizer is None):
            raise _refusal([theirs[name]])
    return {name: value for name, value in defaults.items() if name not in RULES} | rules


def _rules(params: SamplingParams, vocab_size: int) -> dict[str, Any]:
    """The rules of `params` that have an effect, less any id past the vocabulary, which a request may not name."""
    rules = {name: getattr(params, name) for name in RULES}
    rules["suppress_tokens"] = [token for token in params.suppress_tokens or () if token < vocab_size]
    rules["bad_words"] = [word for word in params.bad_words or () if isinstance(word, str) or max(word) < vocab_size]
    rules["logit_bias"] = {str(token): bias for token, bias in (params.logit_bias or {}).items() if token < vocab_size}
    return {name: rule for name, rule in rules.items() if rule}


def _refusal(names: list[str], file: str = "that file") -> ParameterError:
    return ParameterError(
        f"a bundle cannot apply {', '.join(names)}, so its tokens would not be the checkpoint's. To export it anyway, "
        f"take the setting out of {file}, or give a --recipe with ignored_settings = {names}."
    )

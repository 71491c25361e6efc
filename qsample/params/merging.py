"""Sampling parameters from several sources: the caller, a file or request body, and the checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qsample.errors import ParameterError
from qsample.params.checks import unknown_name
from qsample.params.sampling import GRAMMARS, PARAMETERS, SamplingParams

# The bans, biases and stop strings that a checkpoint may bring, beside its filters, penalties and limits.
RULES = ("suppress_tokens", "bad_words", "no_repeat_ngram_size", "logit_bias", "stop")
# The values that switch off a checkpoint's rules.
NEUTRAL_RULES = {name: PARAMETERS[name].neutral for name in RULES}
_NOT_WITH_A_GRAMMAR = ("no_repeat_ngram_size", "stop")  # these would forbid its repeated syntax, or cut it short


def updated(params: SamplingParams, values: Mapping[str, Any]) -> SamplingParams:
    """`params` overridden by values from a file or a request body. A null changes nothing."""
    given: dict[str, Any] = {}
    for name, value in values.items():
        if name not in PARAMETERS:
            raise ParameterError(unknown_name(name, PARAMETERS, "parameter"), field=name, code="unknown_parameter")
        kind = PARAMETERS[name].kind
        if kind.flag_type is int and not kind.is_list and _is_whole_float(value):
            given[name] = int(value)  # pandas writes 12.0 for a column of integers that has gaps
        elif name == "extra" and isinstance(value, Mapping):  # each setting is overridden by itself
            given[name] = {**(params.extra or {}), **{key: each for key, each in value.items() if each is not None}}
        elif value is not None:
            given[name] = value
    return replace(params, **given)


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    unset = {name: value for name, value in defaults.items() if getattr(params, name) is None}
    # What the caller asked for outranks a default that contradicts it.
    if params.num_beams > 1:
        unset = {name: value for name, value in unset.items() if PARAMETERS[name].with_beams}
    if any(getattr(params, name) is not None for name in GRAMMARS):
        unset = {name: value for name, value in unset.items() if name not in _NOT_WITH_A_GRAMMAR}
    if "min_tokens" in unset and params.max_tokens is not None:
        unset["min_tokens"] = min(unset["min_tokens"], params.max_tokens)
    if "max_tokens" in unset and params.min_tokens is not None:
        unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
    return replace(params, **unset) if unset else params


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53

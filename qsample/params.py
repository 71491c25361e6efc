"""Sampling parameters, validated on the host before a request gets a slot."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from qsample.errors import ParameterError
from qsample.signature import MAX_LIST, MAX_POSITION, MAX_VOCAB, TOP_LOGPROBS

MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BEAMS = 16
MAX_BAD_WORDS = 4096
GRAMMARS = ("json_schema", "regex", "choices")
_FLOAT_RANGES = {
    "temperature": (0, 1e30),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "length_penalty": (-10, 10),
}
_INT_RANGES = {
    "top_k": (-1, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (1, 2**63 - 1),
    "min_tokens": (0, MAX_POSITION),
    "logprobs": (0, TOP_LOGPROBS),
    "n": (1, MAX_SAMPLES),
    "no_repeat_ngram_size": (0, MAX_POSITION),
    "num_beams": (1, MAX_BEAMS),
}
# Beam search ranks raw log-probabilities, so these may only have a value that changes nothing.
_WITH_BEAMS: dict[str, tuple[Any, ...]] = {
    "temperature": (0,),
    "top_k": (0, -1),
    "top_p": (1,),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "stop": ((),),
    **dict.fromkeys(GRAMMARS, ()),
}


def check_int(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ParameterError(f"{name} must be an integer, got {value!r:.60}")
    if not low <= int(value) <= high:
        span = f"at least {low}" if high == 2**63 - 1 and int(value) < low else f"between {low} and {high}"
        raise ParameterError(f"{name} must be {span}, got {value}")
    return int(value)


def check_float(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ParameterError(f"{name} must be a number, got {value!r:.60}")
    number: Any = value
    if not -math.inf < number < math.inf:
        raise ParameterError(f"{name} must be finite, got {value}")
    if not low <= number <= high:
        raise ParameterError(f"{name} must be between {low:g} and {high:g}, got {value}")
    return float(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ParameterError(f"{name} must be one of {', '.join(map(str, filter(None, choices)))}, got {value!r:.60}")


def check_list(name: str, value: Any, limit: int) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ParameterError(f"{name} must be a list, got {value!r:.60}")
    items = list(value)
    if len(items) > limit:
        raise ParameterError(f"{name} may hold at most {limit} entries, got {len(items)}")
    return items


def unknown_name(name: str, known: Iterable[str], what: str) -> str:
    close = get_close_matches(str(name), list(known), n=1)
    return f"unknown {what} {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one request. A field left as None takes the checkpoint's default, or else is neutral."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool = False
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    n: int = 1
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    bad_words: Sequence[str | Sequence[int]] | None = None
    suppress_tokens: Sequence[int] | None = None
    no_repeat_ngram_size: int | None = None
    num_beams: int = 1
    length_penalty: float | None = None

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {}
        for name, bounds in _FLOAT_RANGES.items():
            if (value := getattr(self, name)) is not None:
                clean[name] = check_float(name, value, *bounds)
        for name, (low, high) in _INT_RANGES.items():
            if (value := getattr(self, name)) is not None or name in ("n", "num_beams"):
                clean[name] = check_int(name, value, low, high)
        if not isinstance(self.ignore_eos, bool):
            raise ParameterError(f"ignore_eos must be true or false, got {self.ignore_eos!r:.60}")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ParameterError(f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})")
        if self.stop is not None:
            clean["stop"] = _stop_strings(self.stop)
        if self.stop_token_ids is not None:
            ids = check_list("stop_token_ids", self.stop_token_ids, MAX_LIST // 2)  # the model's EOS ids join them
            clean["stop_token_ids"] = tuple(check_int("an id in stop_token_ids", i, 0, MAX_VOCAB) for i in ids)
        if self.logit_bias is not None:
            clean["logit_bias"] = _biases(self.logit_bias)
        for name, value in (clean | _constraints(self)).items():
            object.__setattr__(self, name, value)
        _check_combination(self)


NAMES = tuple(field.name for field in fields(SamplingParams))


def updated(params: SamplingParams, values: Mapping[str, Any]) -> SamplingParams:
    """`params` overridden by values from a file or a request body. A null changes nothing."""
    for name in values:
        if name not in NAMES:
            raise ParameterError(unknown_name(name, NAMES, "parameter"))
    given = {name: value for name, value in values.items() if value is not None}
    for name in _INT_RANGES.keys() & given.keys():  # pandas writes 12.0 for a column of integers that has gaps
        if isinstance(given[name], float) and given[name].is_integer() and abs(given[name]) < 2**53:
            given[name] = int(given[name])
    return replace(params, **given)


def grammar_field(params: SamplingParams) -> str | None:
    return next((name for name in GRAMMARS if getattr(params, name) is not None), None)


def with_defaults(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    unset = {name: value for name, value in defaults.items() if getattr(params, name) is None}
    if params.num_beams > 1:
        unset = {name: value for name, value in unset.items() if name not in _WITH_BEAMS}
    # What the caller asked for outranks a default that contradicts it.
    if "min_tokens" in unset and params.max_tokens is not None:
        unset["min_tokens"] = min(unset["min_tokens"], params.max_tokens)
    if "max_tokens" in unset and params.min_tokens is not None:
        unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
    return replace(params, **unset) if unset else params


def _constraints(params: SamplingParams) -> dict[str, Any]:
    """Only their types. Whether a grammar is valid shows when it is compiled."""
    clean: dict[str, Any] = {}
    if isinstance(params.json_schema, Mapping):
        clean["json_schema"] = dict(params.json_schema)
    elif not isinstance(params.json_schema, str | None):
        raise ParameterError(f"json_schema must be an object or its JSON text, got {params.json_schema!r:.60}")
    if not isinstance(params.regex, str | None):
        raise ParameterError(f"regex must be a string, got {params.regex!r:.60}")
    if params.choices is not None:
        clean["choices"] = tuple(check_list("choices", params.choices, MAX_BAD_WORDS))
        if not clean["choices"] or not all(isinstance(choice, str) for choice in clean["choices"]):
            raise ParameterError(f"choices must be a non-empty list of strings, got {params.choices!r:.60}")
    if params.bad_words is not None:
        clean["bad_words"] = tuple(map(_bad_word, check_list("bad_words", params.bad_words, MAX_BAD_WORDS)))
    if params.suppress_tokens is not None:
        ids = check_list("suppress_tokens", params.suppress_tokens, MAX_VOCAB)
        clean["suppress_tokens"] = tuple(check_int("an id in suppress_tokens", i, 0, MAX_VOCAB) for i in ids)
    return clean


def _bad_word(word: Any) -> str | tuple[int, ...]:
    if not isinstance(word, str):
        ids = check_list("a word in bad_words", word, MAX_STOP_LENGTH)
        word = tuple(check_int("an id in bad_words", i, 0, MAX_VOCAB) for i in ids)
    if not 0 < len(word) <= MAX_STOP_LENGTH:
        raise ParameterError(
            f"a word in bad_words must have 1 to {MAX_STOP_LENGTH} characters or ids, got {word!r:.60}"
        )
    return word


def _check_combination(params: SamplingParams) -> None:
    if len(given := [name for name in GRAMMARS if getattr(params, name) is not None]) > 1:
        raise ParameterError(f"{given[0]} cannot be combined with {given[1]}")
    if given and params.ignore_eos:
        raise ParameterError(f"{given[0]} cannot be combined with ignore_eos: only the end of the text may follow it")
    if params.num_beams == 1:
        if params.length_penalty not in (None, 1):
            raise ParameterError("length_penalty needs num_beams above 1")
        return
    if params.n > params.num_beams:
        raise ParameterError(f"n ({params.n}) must not exceed num_beams ({params.num_beams})")
    for name, harmless in _WITH_BEAMS.items():
        if getattr(params, name) not in (None, *harmless):
            raise ParameterError(f"{name} cannot be combined with num_beams: beam search ranks raw log-probabilities")


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else check_list("stop", stop, MAX_STOP_STRINGS)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise ParameterError(f"stop must hold strings of 1 to {MAX_STOP_LENGTH} characters, got {string!r:.60}")
    return tuple(strings)


def _biases(logit_bias: Any) -> dict[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise ParameterError(f"logit_bias must map token ids to numbers, got {logit_bias!r:.60}")
    biases = {}
    for key, value in check_list("logit_bias", logit_bias.items(), MAX_LIST):
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # JSON keys are strings
        biases[check_int("an id in logit_bias", token, 0, MAX_VOCAB)] = check_float(
            f"logit_bias[{key}]", value, -1e6, 1e6
        )
    return biases

"""The kinds of value that a sampling parameter can have: how each is checked, and how its flag is typed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from qsample.errors import ParameterError
from qsample.limits import MAX_LIST, MAX_VOCAB
from qsample.params.checks import check_float, check_int, check_list

MAX_STOP_STRINGS = 64
MAX_STRING_LENGTH = 1024  # most characters in a stop string or a bad word
MAX_WORDS = 4096  # most entries in choices, and in bad_words
MAX_WORDS_LENGTH = 1 << 17
MAX_BREAKERS, MAX_BREAKER_LENGTH = 64, 40  # as in llama.cpp
MAX_SETTINGS = 64  # of a bundle's processors together
LARGEST_SETTING = 3e38  # a setting is a float32


class Kind(NamedTuple):
    check: Callable[[str, Any], Any]  # takes a parameter's name and a value, and returns the value to store
    flag_type: type
    is_list: bool = False  # a list's flag is repeatable


def number(low: float, high: float) -> Kind:
    return Kind(partial(check_float, low=low, high=high), float)


def integer(low: int, high: int = 2**63 - 1) -> Kind:
    return Kind(partial(check_int, low=low, high=high), int)


def token_ids(limit: int) -> Kind:
    return Kind(partial(_token_ids, limit=limit), int, is_list=True)


def _token_ids(name: str, value: Any, limit: int) -> tuple[int, ...]:
    return tuple(_token_id(name, token) for token in check_list(name, value, limit))


def _token_id(name: str, value: Any) -> int:
    return check_int(f"an id in {name}", value, 0, MAX_VOCAB, field=name)


def _refusal(name: str, rule: str, value: Any) -> ParameterError:
    return ParameterError(f"{name} must {rule}, got {value!r:.60}", field=name)


def _instance(kind: type, rule: str, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise _refusal(name, rule, value)
    return value


def _schema(name: str, value: Any) -> dict[str, Any] | str:
    """Check only a schema's type. Whether it is valid shows when it is compiled."""
    return dict(value) if isinstance(value, Mapping) else _instance(str, "be an object or its JSON text", name, value)


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_STRING_LENGTH:
        raise _refusal(name, f"be a name of 1 to {MAX_STRING_LENGTH} characters", value)
    return value


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = check_list(name, value, MAX_WORDS)
    if not strings or not all(isinstance(string, str) for string in strings):
        raise _refusal(name, "be a non-empty list of strings", value)
    return tuple(strings)


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else check_list(name, value, MAX_STOP_STRINGS)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STRING_LENGTH:
            raise _refusal(name, f"hold strings of 1 to {MAX_STRING_LENGTH} characters", string)
    return tuple(strings)


def _words(name: str, value: Any) -> tuple[str | tuple[int, ...], ...]:
    words = tuple(_word(name, word) for word in check_list(name, value, MAX_WORDS))
    if sum(map(len, words)) > MAX_WORDS_LENGTH:
        raise ParameterError(f"{name} may hold {MAX_WORDS_LENGTH} characters or ids in all", field=name)
    return words


def _word(name: str, word: Any, longest: int = MAX_STRING_LENGTH) -> str | tuple[int, ...]:
    if not isinstance(word, str):
        ids = check_list(f"a word in {name}", word, longest, field=name)
        word = tuple(_token_id(name, token) for token in ids)
    if not 0 < len(word) <= longest:
        message = f"a word in {name} must have 1 to {longest} characters or ids, got {word!r:.60}"
        raise ParameterError(message, field=name)
    return word


def _breakers(name: str, value: Any) -> tuple[str | tuple[int, ...], ...]:
    return tuple(_word(name, word, MAX_BREAKER_LENGTH) for word in check_list(name, value, MAX_BREAKERS))


def _settings(name: str, value: Any) -> dict[str, float]:
    """Whether the names are settings shows only once the bundle is known."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise _refusal(name, "map the names of settings to numbers", value)
    return {
        key: check_float(f"{name}[{key!r:.60}]", each, -LARGEST_SETTING, LARGEST_SETTING, field=name)
        for key, each in check_list(name, value.items(), MAX_SETTINGS)
    }


def _biases(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _refusal(name, "map token ids to numbers", value)
    biases = {}
    for key, bias in check_list(name, value.items(), MAX_LIST):
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = _token_id(name, int(key) if is_json_key else key)
        biases[token] = check_float(f"{name}[{key}]", bias, -1e6, 1e6, field=name)
    return biases


BOOLEAN = Kind(partial(_instance, bool, "be true or false"), bool)
STRING = Kind(partial(_instance, str, "be a string"), str)
NAME = Kind(_name, str)
SCHEMA = Kind(_schema, str)
STRINGS = Kind(_strings, str, is_list=True)
STOP_STRINGS = Kind(_stop_strings, str, is_list=True)
WORDS = Kind(_words, str, is_list=True)
BREAKERS = Kind(_breakers, str, is_list=True)
BIASES = Kind(_biases, str, is_list=True)
SETTINGS = Kind(_settings, str, is_list=True)

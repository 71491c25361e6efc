"""Checks of single values. An error names the value, its range and what was given."""

import math
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from qsample.errors import ParameterError


def check_int(name: str, value: Any, low: int, high: int, *, field: str | None = None) -> int:
    """Check an integer. Give `field` if `name` describes only a part of one, as "an id in bad_words" does."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ParameterError(f"{name} must be an integer, got {value!r:.60}", field=field or name)
    if not low <= int(value) <= high:
        span = f"at least {low}" if high == 2**63 - 1 and int(value) < low else f"between {low} and {high}"
        raise ParameterError(f"{name} must be {span}, got {value}", field=field or name)
    return int(value)


def check_float(name: str, value: Any, low: float, high: float, *, field: str | None = None) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ParameterError(f"{name} must be a number, got {value!r:.60}", field=field or name)
    number: Any = value
    if not -math.inf < number < math.inf:
        raise ParameterError(f"{name} must be finite, got {value}", field=field or name)
    if not low <= number <= high:
        raise ParameterError(f"{name} must be between {low:g} and {high:g}, got {value}", field=field or name)
    return float(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ParameterError(
            f"{name} must be one of {', '.join(map(str, filter(None, choices)))}, got {value!r:.60}", field=name
        )


def check_list(name: str, value: Any, limit: int, *, field: str | None = None) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise ParameterError(f"{name} must be a list, got {value!r:.60}", field=field or name)
    items = list(value)
    if len(items) > limit:
        raise ParameterError(f"{name} may hold at most {limit} entries, got {len(items)}", field=field or name)
    return items


def unknown_name(name: str, known: Iterable[str], what: str) -> str:
    close = get_close_matches(str(name), list(known), n=1)
    return f"unknown {what} {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")

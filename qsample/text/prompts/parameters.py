"""Which of a file's columns are sampling parameters, and their values as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Container, Mapping, Sequence
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from itertools import pairwise
from typing import Any

from qsample.errors import QsampleError
from qsample.params import NAMES, PARAMETERS, unknown_name

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,3})?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,'’\s])[0-9]{3}(\1[0-9]{3})*")
_DECIMAL = re.compile(r"0([.,])[0-9]+|[0-9]+([.,])[0-9]{1,2}")  # a number whose mark cannot separate thousands
_TWO_WAYS = re.compile(r"[1-9][0-9]{0,2}([.,])000")  # a number that is whole whichever way its mark is read
_MOST_DIGITS = 30  # no parameter's range goes further
_MISSING = ("", "null", "na", "n/a", "#n/a")
_WORDS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


_DISTINCTIVE = [name for name in NAMES if name not in ("extra", "grammar", "typical_p")]  # these are near plain words
_BY_LETTERS = {_letters(name): name for name in NAMES}


@cache
def parameter_of(column: str) -> str | None:
    """The parameter that a column is named for, in any case and with any spacing: `Max Tokens` is `max_tokens`."""
    return _BY_LETTERS.get(_letters(column))


@cache
def is_meant_as_a_parameter(column: str) -> bool:
    """Whether a column is named for a parameter, or nearly: a misspelt one must be refused, and not ignored."""
    is_close = len(column) > 2 and get_close_matches(column.lower(), _DISTINCTIVE, cutoff=0.8)
    return bool(parameter_of(column) or is_close)


def thousands_marks(records: Sequence[Mapping[str, Any]], column: str) -> set[str]:
    """The marks that separate thousands in `column`, as the rest of the file shows. This tells 2,000 from 2."""
    if not any(_TWO_WAYS.fullmatch(str(record.get(column)).strip()) for record in records):
        return set()
    if any(str(record.get(column)).strip().isdecimal() for record in records):  # it is not written with decimals
        return {".", ","}
    decimals = (_DECIMAL.fullmatch(str(value).strip()) for record in records for value in record.values())
    in_use = {found[1] or found[2] for found in decimals if found}
    return {".", ","} - in_use if in_use else set()


def read_parameters(columns: Mapping[str, Any], marks: Mapping[str, Container[str]]) -> dict[str, Any]:
    """One record's values by parameter, from the columns that are meant as such, and their `thousands_marks`."""
    values: dict[str, Any] = {}
    for column, value in columns.items():
        name = parameter_of(column)
        if name is None:
            unknown = unknown_name(column.lower(), NAMES, "parameter")
            raise QsampleError(f"{unknown} If it is none, name the columns that are with --parameters.")
        if name in values:
            raise QsampleError(f"two columns give {name}")
        values[name] = _from_text(name, value, marks[column]) if isinstance(value, str) else value
    return values


def could_number_rows(values: Sequence[Any]) -> bool:
    """Whether a column's values, one for each record, could be the rows' numbers, even sorted or filtered."""
    if len(values) < 2 or not all(isinstance(value, int | float) for value in values):
        return False
    return all(a < b for a, b in pairwise(values)) or len(set(values)) == len(values) > 2


def _from_text(name: str, text: str, marks: Container[str]) -> Any:
    """A parameter's value from its text. Text that is no such value is returned, for the parameter to refuse."""
    kind, word = PARAMETERS[name].kind, unicodedata.normalize("NFKC", text).strip().casefold()
    if kind.is_list or kind.flag_type is str:
        return text
    if word in _MISSING:
        return None
    if kind.flag_type is bool:
        return _WORDS.get(word, text)
    if kind.flag_type is int and (grouped := _THOUSANDS.fullmatch(word)):
        if _TWO_WAYS.fullmatch(word) and grouped[1] not in marks:
            small, large = word[:-4], word.replace(grouped[1], "")
            raise QsampleError(f"{name} {word} could be {small} or {large}. Write it with no separator.")
        word = word.replace(grouped[1], "")
    if not _NUMBER.fullmatch(word):
        return text
    number = Decimal(word.replace(",", "."))
    if number.adjusted() > _MOST_DIGITS:
        return text
    return int(number) if kind.flag_type is int and number == number.to_integral_value() else float(number)

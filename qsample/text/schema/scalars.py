"""The strings and the numbers that a branch of a schema allows."""

import json
import math
from decimal import Decimal
from fractions import Fraction

from qsample.text.lark import Lark
from qsample.text.schema import numbers
from qsample.text.schema.branches import Branch, Schema, kind_of
from qsample.text.schema.formats import FORMATS
from qsample.text.schema.patterns import found_in, is_found
from qsample.text.schema.quoting import JSON
from qsample.text.schema.texts import ANY_CHARACTER, AllOf, Repeated, Text, Words


def strings_of(schema: Schema, branch: Branch, lark: Lark) -> Text | None:
    least, most = branch.counts("minLength", "maxLength")
    if most is not None and least > most:
        return None
    patterns = branch.each("pattern")
    for name in branch.each("format"):
        with schema.if_possible():
            if name not in FORMATS:
                raise ValueError(f"the format {name!r:.40} cannot be enforced")
            patterns.append(f"^{FORMATS[name]}$")
    if branch.values is not None:
        words = [each for each in branch.values if isinstance(each, str)]
        words = [word for word in words if least <= len(word) and (most is None or len(word) <= most)]
        for pattern in patterns:
            with schema.if_possible():
                words = [word for word in words if is_found(pattern, word)]
        return Words(tuple(words)) if words else None
    text: Text = Repeated(ANY_CHARACTER, least, most)
    conditions = [text] if least or most is not None else []
    for pattern in patterns:
        with schema.if_possible():
            narrower = AllOf((*conditions, found_in(pattern)))
            if not is_possible(narrower, lark):
                return None
            text, conditions = narrower, list(narrower.texts)
    return text


def is_possible(text: Text, lark: Lark) -> bool:
    return lark.matches_something(JSON.terminal(lark, text))


def numbers_of(schema: Schema, branch: Branch, lark: Lark) -> list[str]:
    """Return terminals for the numbers, or a rule if they must be multiples."""
    is_integer = "number" not in branch.kinds
    least, most = _limit(branch, "minimum", 1, is_integer), -_limit(branch, "maximum", -1, is_integer)
    factors = [_exact(each) for each in branch.each("multipleOf")]
    if branch.values is not None:
        values = [each for each in branch.values if kind_of(each) in ("integer", "number")]
        return [
            numbers.exactly(lark, _decimal(value), is_integer or float(value) != value)
            for value in values
            if least <= _exact(value) <= most and not any(_exact(value) % factor for factor in factors)
        ]
    if least > most:
        return []
    within = numbers.between(lark, _written(least), _written(most), is_integer)
    if not factors:
        return [within]
    factor = Fraction(
        math.lcm(*(each.numerator for each in factors)), math.gcd(*(each.denominator for each in factors))
    )
    if math.ceil(least / factor) * factor > most:
        return []
    if factor.numerator == 1 and (
        multiples := within if is_integer else numbers.in_steps(lark, within, factor.denominator)
    ):
        return [multiples]
    with schema.if_possible():
        return _multiples(branch, factor, is_integer, lark)
    return [within]


def _multiples(branch: Branch, factor: Fraction, is_integer: bool, lark: Lark) -> list[str]:
    """Leave multiples to llguidance. It gives a fraction as many digits as the factor has."""
    is_whole = is_integer or factor.denominator == 1
    bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    parts = [{name: part.schema[name] for name in bounds if name in part.schema} for part in branch.parts]
    own = (
        {"type": "integer", "multipleOf": factor.numerator}
        if is_whole
        else {"type": "number", "multipleOf": float(factor)}
    )
    rule = lark.rule(f"%json {json.dumps(own | {'allOf': parts, 'x-guidance': {'whitespace_flexible': False}})}")
    if not lark.matches_something(rule):
        return []
    return [rule, lark.rule(rf"{rule} /\.0+/")] if is_whole and not is_integer else [rule]


def _limit(branch: Branch, keyword: str, sign: int, is_integer: bool) -> Fraction:
    """Return the least value that `sign` times the number may have."""
    limits = [-Fraction(numbers.LARGEST)]
    for part in branch.parts:
        included, excluded = part.schema.get(keyword), part.schema.get(f"exclusive{keyword.title()}")
        if isinstance(excluded, bool):  # draft 4
            included, excluded = (None, included) if excluded else (included, None)
        if included is not None:
            limits.append(_exact(sign * included))
        if excluded is not None:  # a reader rounds to a float, which must still be beyond it
            limits.append(
                _exact(math.floor(sign * excluded) + 1 if is_integer else math.nextafter(sign * excluded, math.inf))
            )
    return Fraction(math.ceil(max(limits))) if is_integer else max(limits)


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number))


def _exact(number: float) -> Fraction:
    return Fraction(_decimal(number))


def _written(number: Fraction) -> Decimal:
    return _decimal(int(number) if number.denominator == 1 else float(number))

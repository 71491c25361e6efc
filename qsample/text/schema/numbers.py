"""Terminals for the numbers between two bounds.

A number may be plain, with any zeros at its end, or have one digit before its point and an exponent. An integer is only
digits, since a program that asked for one would refuse 5.0.
"""

import sys
from decimal import Decimal

from qsample.text.lark import Lark, either
from qsample.text.schema.ranges import numerals, within

LARGEST = Decimal(repr(sys.float_info.max))
_WHOLE = "(?:0|[1-9][0-9]{0,308})"
_FRACTION = r"(?:\.[0-9]+)?"
_MANTISSA = f"[1-9]{_FRACTION}[eE]"
_MOST_EXPONENT = 999
_MOST_STEPS = 1000
# With no bounds the point may be anywhere, as long as the number stays finite.
_UNBOUNDED = rf"-?(?:0|[1-9][0-9]{{0,199}}){_FRACTION}(?:[eE](?:-[0-9]+|\+?0*[0-9]{{1,2}}))?"


def between(lark: Lark, least: Decimal, most: Decimal, is_integer: bool) -> str:
    """Return the terminal for the numbers from `least` to `most`, both included."""
    choices = [f"/{_UNBOUNDED}/"] * (not is_integer and (least, most) == (-LARGEST, LARGEST))
    if least <= 0 <= most:
        choices.append("/-?0/" if is_integer else r"/-?0(?:\.0+)?(?:[eE][+-]?[0-9]{1,3})?/")
    for sign, low, high in (("", least, most), ('"-"', most.copy_negate(), least.copy_negate())):
        if high > 0:
            scientific = f"{_MANTISSA}{_exponents(-_MOST_EXPONENT, _MOST_EXPONENT)}"
            conditions = [f"/{_WHOLE}/" if is_integer else f"/{_WHOLE}{_FRACTION}|{scientific}/"]
            if low > 0:
                conditions.append(either([_above(low), _equal(low, is_integer)]))
            choices.append(f"{sign} ({' & '.join(conditions)} & ~{_above(high)})")
    return lark.terminal(" | ".join(choices))


def in_steps(lark: Lark, numbers: str, steps: int) -> str | None:
    """Return those of the terminal `numbers` that are a multiple of 1 / `steps`, or None if the steps are too many."""
    if str(steps).rstrip("0") == "1":
        fractions = f"[0-9]{{0,{len(str(steps)) - 1}}}"
    elif steps <= _MOST_STEPS:
        fractions = "|".join(format(Decimal(step) / steps, "f")[2:] for step in range(steps))
    else:
        return None
    return lark.terminal(rf"{numbers} & /-?[0-9]+(?:\.(?:{fractions})0*)?/")


def exactly(lark: Lark, value: Decimal, is_integer: bool) -> str:
    if not value:
        return between(lark, value, value, is_integer)
    return lark.terminal('"-" ' * (value < 0) + _equal(value.copy_abs(), is_integer))


def _equal(value: Decimal, is_integer: bool) -> str:
    whole, _, fraction = format(value, "f").partition(".")
    if is_integer:
        return f"/{whole}/"
    digits, exponent = _digits(value), value.adjusted()
    scientific = f"{digits[0]}{_decimals(digits[1:])}[eE]{_exponents(exponent, exponent)}"
    return f"/{whole}{_decimals(fraction.rstrip('0'))}|{scientific}/"


def _decimals(digits: str) -> str:
    return rf"\.{digits}0*" if digits else r"(?:\.0+)?"


def _above(bound: Decimal) -> str:
    """Return an expression that, of the numbers with no sign, matches those above a positive bound."""
    digits, exponent = _digits(bound), bound.adjusted()
    begun = ["".join(rf"{each}\.?" for each in digits[:count]) for count in range(len(digits) + 1)]
    ways = [f"{begun[at]}[{int(digit) + 1}-9]" for at, digit in enumerate(digits) if digit != "9"]
    greater = f"(?:{'|'.join([*ways, begun[-1] + '[0.]*[1-9]'])})[0-9.]*"  # in its digits, wherever the point is
    if exponent >= 0:
        plain = [f"/[0-9]{{{exponent + 2},}}{_FRACTION}/", f"(/[0-9]{{{exponent + 1}}}{_FRACTION}/ & /{greater}/)"]
    else:
        zeros = -exponent - 1
        fewer_zeros = rf"|0\.0{{0,{zeros - 1}}}[1-9][0-9]*" if zeros else ""
        plain = [rf"/[1-9][0-9.]*{fewer_zeros}|0\.0{{{zeros}}}{greater}/"]
    larger = f"/{_MANTISSA}{_exponents(exponent + 1, _MOST_EXPONENT)}/"
    return either([*plain, larger, f"/{greater}[eE]{_exponents(exponent, exponent)}/"])


def _digits(value: Decimal) -> str:
    return "".join(map(str, value.as_tuple().digits)).strip("0")


def _exponents(least: int, most: int) -> str:
    """Return a pattern for these exponents, which may have up to three digits."""
    ways = []
    for sign, low, high in ((r"\+?", least, most), ("-", -most, -least)):
        for width in (1, 2, 3):
            if fitting := within([(low, high)], 0, 10**width - 1):
                ways.append(sign + numerals(fitting, width, 10))
    return f"(?:{'|'.join(ways)})"

"""Sets of integers, such as code points, and patterns for their numerals."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # each holds its first and its last. They are in order, and do not overlap


def within(ranges: Iterable[tuple[int, int]], least: int, most: int) -> Ranges:
    return tuple((max(first, least), min(last, most)) for first, last in ranges if first <= most and last >= least)


def without(ranges: Ranges, numbers: Iterable[int]) -> Ranges:
    for number in numbers:
        ranges = within(ranges, 0, number - 1) + within(ranges, number + 1, 1 << 32)
    return ranges


def holds(ranges: Ranges, number: int) -> bool:
    return bool(within(ranges, number, number))


def numerals(ranges: Ranges, width: int, base: int) -> str:
    """Return a pattern for these numbers, each written with `width` digits, whose letters may have either case."""
    if ranges == ((0, base**width - 1),):
        return f"[{'0-9' if base == 10 else '0-9a-fA-F'}]{{{width}}}" if width else ""
    step = base ** (width - 1)
    digits: dict[Ranges, str] = {}  # the first digits, by what may follow them
    for digit in range(ranges[0][0] // step, ranges[-1][1] // step + 1):
        if inside := within(ranges, digit * step, (digit + 1) * step - 1):
            rest = tuple((first % step, last % step) for first, last in inside)
            digits[rest] = digits.get(rest, "") + (f"{digit:x}{digit:X}" if digit > 9 else str(digit))
    return f"(?:{'|'.join(f'[{first}]{numerals(rest, width - 1, base)}' for rest, first in digits.items())})"

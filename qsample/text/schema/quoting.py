"""Write a set of strings as a terminal that admits every spelling of each of their characters."""

import os
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from qsample.text.lark import NOTHING, Lark, either, escaped
from qsample.text.schema.ranges import Ranges, holds, numerals, within, without
from qsample.text.schema.texts import AllOf, AnyOf, Character, Joined, Repeated, Text, Words

SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_EMPTY = '""'


@dataclass(frozen=True)
class Quoting:
    """How the characters of a string are written. With no `quote`, each stands for itself and none is escaped."""

    quote: str = ""
    is_python: bool = False  # adds Python's escapes to JSON's, and lets tabs and line breaks stand unescaped
    is_plain: bool = False  # whether printable ASCII has no escape by its code

    def terminal(self, lark: Lark, text: Text) -> str:
        """Return the terminal for what lies between the quotes."""
        match text:
            case Character(ranges):
                return lark.terminal(_spellings(self, ranges))
            case Words(words):
                return self._words(lark, sorted(set(words)))
            case Repeated(inner, least, most):
                count = "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"
                body = _EMPTY if most == 0 else self.terminal(lark, inner) + count
            case Joined(texts):
                body = " ".join(self.terminal(lark, each) for each in texts) or _EMPTY
            case AnyOf(texts):
                body = " | ".join(self.terminal(lark, each) for each in texts)
            case AllOf(texts, excluded):
                conditions = [self.terminal(lark, each) for each in texts]
                body = " & ".join(conditions + [f"~{self.terminal(lark, each)}" for each in excluded])
        return body if body.isalnum() else lark.terminal(body)  # a name needs no other

    def _words(self, lark: Lark, words: list[str]) -> str:
        """Write sorted words as a tree of their common beginnings, so that a long list costs a mask little."""
        common = os.path.commonprefix(words)  # noqa: RUF071 (these are no paths)
        parts = [lark.terminal(_spellings(self, ((ord(each), ord(each)),))) for each in common]
        if rests := [word[len(common) :] for word in words if word != common]:
            branches = either(self._words(lark, list(group)) for _, group in groupby(rests, lambda rest: rest[0]))
            parts.append(branches + "?" * (common in words))
        return lark.terminal(" ".join(parts) or _EMPTY)


@lru_cache(4096)
def _spellings(quoting: Quoting, ranges: Ranges) -> str:
    basic, astral = within(ranges, 0, 0xD7FF) + within(ranges, 0xE000, 0xFFFF), within(ranges, 0x10000, 0x10FFFF)
    plain, escapes = basic + astral, []
    if quoting.quote:
        controls = [code for code in range(0x20) if not (quoting.is_python and chr(code) in "\t\r\n")]
        short = SHORT_ESCAPES | ({"'": "'"} if quoting.is_python else {})
        escapes = [escaped(letter) for letter, meant in short.items() if holds(plain, ord(meant))]
        basic = within(basic, 0, 0x1F) + within(basic, 0x7F, 0xFFFF) if quoting.is_plain else basic
        escapes += [f"u{numerals(basic, 4, 16)}"] if basic else []
        escapes += _surrogate_pairs(astral)
        for letter, width in (("x", 2), ("U", 8)) if quoting.is_python else ():
            if fitting := within(plain, 0, 16**width - 1):
                escapes.append(letter + numerals(fitting, width, 16))
        plain = without(plain, [*controls, ord(quoting.quote), ord("\\")])
    members = "".join(f"\\x{{{first:x}}}-\\x{{{last:x}}}" for first, last in plain)
    choices = [f"[{members}]"] * bool(plain) + [rf"\\(?:{'|'.join(escapes)})"] * bool(escapes)
    return f"/{'|'.join(choices)}/" if choices else NOTHING


def _surrogate_pairs(astral: Ranges) -> list[str]:
    lows: dict[int, list[tuple[int, int]]] = {}  # by the high surrogate
    for first, last in astral:
        for block in range(first >> 10, (last >> 10) + 1):
            least, most = max(first, block << 10), min(last, block << 10 | 0x3FF)
            lows.setdefault(0xD7C0 + block, []).append((0xDC00 | least & 0x3FF, 0xDC00 | most & 0x3FF))
    highs: dict[Ranges, list[tuple[int, int]]] = {}  # by the low surrogates that may follow them
    for high, low in lows.items():
        runs = highs.setdefault(tuple(low), [])
        runs.append((runs.pop()[0] if runs and runs[-1][1] == high - 1 else high, high))
    return [rf"u{numerals(tuple(high), 4, 16)}\\u{numerals(low, 4, 16)}" for low, high in highs.items()]


RAW = Quoting()
JSON = Quoting('"')

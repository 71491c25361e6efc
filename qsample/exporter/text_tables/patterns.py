"""Rewrite an Oniguruma pattern over characters as one over their classes, each of which is a byte.

What remains of the syntax means the same to Oniguruma, PCRE2 and Python, and needs no knowledge of Unicode.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from qsample.exporter.text_tables import characters
from qsample.exporter.text_tables.characters import Characters
from qsample.exporter.text_tables.packing import NotCovered

Part = str | Characters  # syntax, or the characters that may stand at one position

_ESCAPE = r"\\(?:[pP]\{\^?[\w -]+\}|x\{[0-3]?[0-9A-Fa-f]{1,4}\}|x[0-7][0-9A-Fa-f]|u[0-9A-Fa-f]{4}|[sSdDwWhHrntfv]|\W)"
_MEMBER = rf"{_ESCAPE}|[^\\\[\]]"
_PART = re.compile(
    r"(?P<opening>\((?:\?(?:i?:|[=!>])|(?![?*])))"
    # Oniguruma reads {1,3}+ and {3}? as a repeat of a repeat, where the others do not.
    r"|(?P<repeat>(?:[?*+][?+]?|\{\d+(?:,\d*)?\})(?![?*+{]))"
    r"|(?P<mark>[|)$])"
    rf"|(?P<set>\[(?:{_MEMBER}|\[(?:{_MEMBER})+\])+\]|{_ESCAPE}|\.)"
    r"|(?P<literal>[^\\\[\](){?*+^])"
)
_CASELESS = re.compile(r"\[[A-Za-z]+\]|[ -~]|\u2019")
_LIGATURES = re.compile("s[st]|f[fil]", re.IGNORECASE)  # without regard to case, each of these matches one character


@lru_cache(32)
def from_regex(pattern: str) -> tuple[str, np.ndarray]:
    return over_classes(list(_parts(pattern)))


def over_classes(parts: Sequence[Part]) -> tuple[str, np.ndarray]:
    """Return the pattern, and the rows that give each character's class."""
    sets = list(dict.fromkeys(part for part in parts if not isinstance(part, str)))
    if not sets:
        raise NotCovered("a pattern matches no character")
    rows, members = characters.classes_of(sets)
    written = {
        each: "[" + "".join(f"\\x{member:02x}" for member in classes) + "]" if classes else "(?!)"
        for each, classes in zip(sets, members, strict=True)
    }
    return "".join(part if isinstance(part, str) else written[part] for part in parts), rows


def _parts(pattern: str) -> Iterator[Part]:
    ignores_case, previous, at = [False], "", 0  # the first has an item for each open group
    while at < len(pattern):
        found = _PART.match(pattern, at)
        if found is None or ord(max(found[0])) > characters.LAST_ASKED:
            raise NotCovered(f"its pattern has {pattern[at : at + 12]!r}")
        text, at = found[0], found.end()
        if found["opening"]:
            ignores_case.append(ignores_case[-1] or text == "(?i:")
            yield "(?:" if text in ("(", "(?i:") else text
        elif text == "$":
            yield from ("(?=", characters.only("\n"), r"|(?![\x00-\xff]))")
        elif found["repeat"] or found["mark"]:
            ignores_case = ignores_case[:-1] if text == ")" else ignores_case
            yield text
        elif not ignores_case[-1]:
            yield characters.only(text) if found["literal"] else characters.matching(text)
        elif _CASELESS.fullmatch(text) and not _LIGATURES.fullmatch(previous + text):
            yield characters.matching(f"(?i:{text})")
        else:
            raise NotCovered(f"its pattern ignores the case of {previous + text!r:.40}")
        previous = text

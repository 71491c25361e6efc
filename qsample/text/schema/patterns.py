"""Read a schema's `pattern` as a set of strings. The module `regex` says which characters each class holds."""

import re
import sys
from array import array
from functools import cache, lru_cache

from qsample.text.schema.ranges import within
from qsample.text.schema.texts import ANYTHING, AnyOf, Character, Joined, Repeated, Text

_ESCAPE = r"\\(?:[pPxu]\{[^}]*\}|[pP].|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_PAIR = r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"
_PIECE = re.compile(
    rf"""(?P<start>\^|\\A) | (?P<end>\$|\\[zZ]) | (?P<bar>\|) | (?P<close>\))
    | \(\?(?P<flags>[ims]+)\) | (?P<open>\((?:\?(?P<own_flags>[ims]*):|\?P?<\w+>|(?!\?)))
    | (?P<count>[*+?]|\{{\d+(?:,\d*)?\}})\??
    | (?P<refused>\(\?.?.?|\\[bBk1-9])
    | (?P<character>\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|{_PAIR}|{_ESCAPE}|.)""",
    re.VERBOSE | re.DOTALL,
)
# JSON Schema's digits and word characters are ASCII.
_CLASSES = {r"\d": "0-9", r"\D": r"\x00-/:-\U0010ffff", r"\w": "_A-Za-z0-9", r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_START, _END = "^", "$"
_EMPTY = Joined(())

_Item = Text | str | list[list["_Item"]]  # a text, an anchor, or the alternatives of a group


@lru_cache(256)
def found_in(pattern: str) -> Text:
    """Return the strings in which `pattern` is found. Raises ValueError if it cannot be enforced."""
    groups: list[list[list[_Item]]] = [[[]]]  # those that are open, outermost first
    flags = [""]
    for piece in _PIECE.finditer(pattern):
        items = groups[-1][-1]
        if piece["character"]:
            items.append(_character(piece[0], flags[-1]))
        elif piece["count"] and items:
            least, comma, most = piece["count"].strip("{}").partition(",")
            count = _COUNTS.get(least) or (int(least), int(most or least) if most or not comma else None)
            items.append(Repeated(_whole([[items.pop()]]), *count))
        elif piece["start"] or piece["end"]:
            items.append(_START if piece["start"] else _END)
        elif piece["bar"]:
            groups[-1].append([])
        elif piece["flags"]:
            flags[-1] += piece["flags"]
        elif piece["open"]:
            groups.append([[]])
            flags.append(flags[-1] + (piece["own_flags"] or ""))
        elif piece["close"] and len(groups) > 1:
            flags.pop()
            group = groups.pop()
            groups[-1][-1].append(group)
        else:
            raise ValueError(f"a pattern cannot have {piece[0]} here, in {pattern!r:.60}")
    if len(groups) > 1:
        raise ValueError(f"a group is not closed in the pattern {pattern!r:.60}")
    return _whole(groups[0], ANYTHING, ANYTHING)


def is_found(pattern: str, string: str) -> bool:
    import regex

    found_in(pattern)  # so that the same patterns are refused

    def translated(piece: re.Match[str]) -> str:
        return _for_regex(piece[0]) if piece["character"] else r"\Z" if piece["end"] else piece[0]

    return bool(regex.search(_PIECE.sub(translated, pattern), string))


def _whole(alternatives: list[list[_Item]], before: Text | None = None, after: Text | None = None) -> Text:
    """Join a group's items. At an end of the pattern it is given what may lie beyond, which an anchor takes away."""
    choices = []
    for alternative in alternatives:
        items, first, last = alternative, before, after
        texts: list[Text | None] = []
        while first and items[:1] == [_START]:
            items, first = items[1:], _EMPTY
        while last and items[-1:] == [_END]:
            items, last = items[:-1], _EMPTY
        for index, item in enumerate(items or [_EMPTY]):
            ends = first if index == 0 else None, last if index >= len(items) - 1 else None
            if isinstance(item, str):
                raise ValueError(f"a pattern can have {item} only at its end")
            texts += [_whole(item, *ends)] if isinstance(item, list) else [ends[0], item, ends[1]]
        choices.append(Joined(tuple(text for text in texts if text and text is not _EMPTY)))
    return choices[0] if len(choices) == 1 else AnyOf(tuple(choices))


@lru_cache(1024)
def _character(written: str, flags: str) -> Character:
    import regex

    if len(written) == 1 and written not in ".[\\" and "i" not in flags:
        return Character(((ord(written), ord(written)),))
    # Unless it mentions more than ASCII, a class holds all other characters or none.
    is_simple = written.isascii() and not re.search(r"\\[^dDwWnrt\W]|\[:", written)
    try:
        runs = regex.finditer(f"(?{flags}:{_for_regex(written)})+", _characters(0x81 if is_simple else 0x110000))
    except regex.error as error:
        raise ValueError(f"a pattern cannot have {written!r:.40}: {error.msg}") from None
    ranges = [(run.start(), 0x10FFFF if is_simple and run.end() == 0x81 else run.end() - 1) for run in runs]
    return Character(within(ranges, 0, 0xD7FF) + within(ranges, 0xE000, 0x10FFFF))


def _for_regex(written: str) -> str:
    """Rewrite one character or class in the syntax of the module `regex`."""

    def pair(found: re.Match[str]) -> str:
        return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")

    def escape(found: re.Match[str]) -> str:
        code = re.fullmatch(r"\\[xu]\{([0-9a-fA-F]+)\}", found[0])
        return f"\\U{int(code[1], 16):08x}" if code else _CLASSES.get(found[0], found[0])

    written = {"[^]": r"[\s\S]"}.get(written, written)
    written = re.sub(r"(\\.)|-(?=\\[dDwW])", lambda found: found[1] or r"\-", written)  # such a hyphen begins no range
    return re.sub(_ESCAPE, escape, re.sub(_PAIR, pair, f"[{written}]" if written in _CLASSES else written))


@cache
def _characters(count: int) -> str:
    return array("I", range(count)).tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")

"""Read a value that has JSON's structure, and whose strings, keys and words are spelled in some other way."""

import re
from collections.abc import Callable

NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"


def token_pattern(own: str, words: str = "true|false|null") -> re.Pattern[str]:
    """Return the pattern of one token. `own` has a named group for each kind that is not spelled as in JSON."""
    return re.compile(rf"[ \t\r\n]*+(?:{own}|(?P<same>[\[\]{{}},:]|{NUMBER}|{words}))", re.DOTALL)


def read_value(
    text: str, start: int, token: re.Pattern[str], as_json: Callable[[re.Match[str]], str]
) -> tuple[str, int] | None:
    """Return the value at `start` as JSON, and where it ends. The grammar has seen to the order of its tokens."""
    parts, depth = [], 0
    while found := token.match(text, start):
        parts.append(found["same"] or as_json(found))
        start, depth = found.end(), depth + (parts[-1] in ("[", "{")) - (parts[-1] in ("]", "}"))
        if depth <= 0:
            return "".join(parts), start
    return None

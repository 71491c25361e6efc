"""Write a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from qsample.text.grammar_source import JSON_OPTIONS

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_value(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': JSON_OPTIONS}, ensure_ascii=False)}"


class Lark:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` maps names to ids, for the tokens that `sequence` matches as tokens and not as text."""
        self._special = special
        self._names = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._lines: dict[str, str] = {}

    def rule(self, body: str = "", attributes: str = "") -> str:
        """Add a rule, and return its name. A rule with no `body` must get one later from `define`."""
        name = f"rule{len(self._lines)}"
        self._lines[name] = f"{name}{attributes}: {body}"
        return name

    def define(self, name: str, body: str) -> None:
        self._lines[name] += body

    def terminal(self, body: str) -> str:
        name = f"TERMINAL{len(self._lines)}"
        self._lines[name] = f"{name}: {body}"
        return name

    def sequence(self, text: str) -> str:
        pieces = self._names.split(text)  # text, a special token, text, ...
        items = [f"<[{self._special[each]}]>" if at % 2 else literal(each) for at, each in enumerate(pieces) if each]
        return " ".join(items)

    def starts_with_token(self, text: str) -> bool:
        return bool(self._names.match(text))

    def up_to(self, free: str, end: str) -> str:
        """Return an expression that matches the terminal `free` up to and including the first `end`."""
        if self.starts_with_token(end):
            return f"{free} {self.sequence(end)}"
        return self.rule(f"{free} {literal(end)}", "[lazy]")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines.values()])

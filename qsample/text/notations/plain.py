"""JSON itself. The other notations say how they differ from it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from qsample.text.lark import SPACE, Lark, escaped, literal
from qsample.text.schema.branches import Node
from qsample.text.schema.objects import Members
from qsample.text.schema.quoting import JSON
from qsample.text.schema.rules import Rules
from qsample.text.schema.texts import Text

# For a notation that writes 5 and "5" alike: the types that each argument may have.
Kinds = Mapping[str, list[str]]


class Layout(NamedTuple):
    """Patterns for the white space that may stand around punctuation, and for the comma and the colon."""

    space: str = SPACE
    comma: str = ","
    colon: str = ":"
    is_plain: bool = (
        False  # whether to forbid what only leads a model astray: needless escapes, and unlisted keys first
    )


class Json:
    def __init__(self, layout: Layout | None = None) -> None:
        self._layout = layout or Layout()

    def arguments(self, rules: Rules, closing: str) -> str | None:
        """Return the rule for a call's arguments, or None if none fit. Those without brackets end with `closing`."""
        return rules.objects(self.members(rules))

    def kinds(self, rules: Rules) -> Kinds:
        """Return what `read` needs to know of the schema."""
        return {}

    def write(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def read(self, text: str, start: int, kinds: Kinds) -> tuple[str, int] | None:
        """Return the arguments at `start` as JSON, and where they end, or None if they are not yet whole."""
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            return None
        return (text[start:end], end) if isinstance(value, dict) else None

    def string(self, lark: Lark, text: Text) -> str:
        quoting = replace(JSON, is_plain=self._layout.is_plain)
        return lark.terminal(rf'"\"" {quoting.terminal(lark, text)} "\""')

    def key(self, lark: Lark, text: Text, colon: str) -> str:
        return f"{self.string(lark, text)} {colon}"

    def word(self, lark: Lark, value: bool | None) -> str:
        return lark.terminal(literal(json.dumps(value)))

    def punctuation(self, lark: Lark, marks: str) -> list[str]:
        """Return a terminal for each mark, with the white space that may stand on its inner side."""
        space, comma, colon, _ = self._layout
        patterns = [{",": comma, ":": colon}.get(mark, escaped(mark)) for mark in marks]
        return [
            lark.terminal(f"/{space * (mark not in '[{')}{pattern}{space * (mark not in ']}')}/")
            for mark, pattern in zip(marks, patterns, strict=True)
        ]

    def members(self, rules: Rules) -> Members:
        opening, comma, colon, closing = self.punctuation(rules.lark, "{,:}")

        def entry(keys: Text, node: Node) -> str | None:
            value = rules.value(node)
            return value and rules.lark.rule(f"{self.key(rules.lark, keys, colon)} {value}")

        return Members(opening, comma, closing, entry, self._layout.is_plain)

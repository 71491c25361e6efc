"""Arguments as in Python: `city="Oslo", days=3`. Models mix Python's spellings with JSON's, so both are admitted."""

import json
import re
from typing import Any

from qsample.text.lark import Lark, either, literal
from qsample.text.notations.plain import Json, Kinds
from qsample.text.notations.tokens import read_value, token_pattern
from qsample.text.schema.branches import Node
from qsample.text.schema.objects import Members
from qsample.text.schema.patterns import found_in
from qsample.text.schema.quoting import RAW, SHORT_ESCAPES, Quoting
from qsample.text.schema.rules import Rules
from qsample.text.schema.texts import AllOf, Text, Words

_QUOTINGS = (Quoting('"', is_python=True), Quoting("'", is_python=True))
PYTHONS_WORDS = {"True": "true", "False": "false", "None": "null"}
_STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_TOKEN = token_pattern(f"(?P<string>{_STRING})|(?P<word>{'|'.join(PYTHONS_WORDS)})")
_ESCAPE = re.compile(r"\\(?:x(..)|u(....)|U(.{8})|(.))", re.DOTALL)
_NAME = r"""[^ \t\r\n=,()'"](?: ?[^ \t\r\n=,()])*"""
_KEYWORD = re.compile(rf"[ \t\r\n]*(?:(?P<name>{_NAME})|(?P<string>{_STRING}))[ \t\r\n]*=")
_COMMA = re.compile(r"[ \t\r\n]*,")


class Python(Json):
    def arguments(self, rules: Rules, closing: str) -> str | None:
        lark = rules.lark
        comma, equals = self.punctuation(lark, ",=")

        def entry(keys: Text, node: Node) -> str | None:
            if not isinstance(keys, Words):
                name = RAW.terminal(lark, AllOf((keys, found_in(f"^{_NAME}$"))))
            else:
                name = RAW.terminal(lark, keys) if re.fullmatch(_NAME, keys.words[0]) else self.string(lark, keys)
            value = rules.value(node)
            return value and lark.rule(f"{lark.terminal(f'{name} {equals}')} {value}")

        return rules.objects(Members("", comma, closing, entry))

    def write(self, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return str(arguments)
        return ", ".join(f"{key}={self._written(value)}" for key, value in arguments.items())

    def read(self, text: str, start: int, kinds: Kinds) -> tuple[str, int] | None:
        entries, at = [], start
        while keyword := _KEYWORD.match(text, at):
            if (found := self.read_value(text, keyword.end())) is None:
                return None
            entries.append(f"{literal(keyword['name']) if keyword['name'] else _as_json(keyword)}: {found[0]}")
            start = found[1]
            if not (comma := _COMMA.match(text, start)):
                break
            at = comma.end()
        return f"{{{', '.join(entries)}}}", start

    def read_value(self, text: str, start: int) -> tuple[str, int] | None:
        return read_value(text, start, _TOKEN, _as_json)

    def string(self, lark: Lark, text: Text) -> str:
        quoted = (f"{literal(each.quote)} {each.terminal(lark, text)} {literal(each.quote)}" for each in _QUOTINGS)
        return lark.terminal(either(quoted))

    def word(self, lark: Lark, value: bool | None) -> str:
        return lark.terminal(either([literal(json.dumps(value)), literal(repr(value))]))

    def _written(self, value: Any) -> str:
        return repr(value) if value is None or isinstance(value, bool) else super().write(value)


def _as_json(token: re.Match[str]) -> str:
    if token["string"] is None:
        return PYTHONS_WORDS[token["word"]]
    halves = _ESCAPE.sub(_unescaped, token["string"][1:-1])
    return literal(halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _unescaped(escape: re.Match[str]) -> str:
    return SHORT_ESCAPES.get(escape[4], escape[4]) if escape[4] else chr(int(escape[escape.lastindex or 0], 16))

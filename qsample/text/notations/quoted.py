"""Gemma's arguments: JSON with bare keys, and each string unescaped between two quotes, which may be special tokens."""

import json
import re
from typing import Any

from qsample.text.lark import Lark, either, literal
from qsample.text.markup import Markers
from qsample.text.notations.plain import Json, Kinds
from qsample.text.notations.tokens import read_value, token_pattern
from qsample.text.schema.patterns import found_in
from qsample.text.schema.quoting import RAW
from qsample.text.schema.texts import AllOf, Text, Words, containing


class Quoted(Json):
    def __init__(self, quote: str, markers: Markers) -> None:
        super().__init__()
        self._quote, self._markers = quote, markers
        letters = rf'[^ \t\r\n\[\]{{}},:"{re.escape(quote[0])}]+'
        self._bare = f"{letters}(?: {letters})*"
        mark = re.escape(markers.marked(quote))
        self._token = token_pattern(rf"{mark}(?P<string>.*?){mark}|(?!{mark})(?P<key>{self._bare})(?=[ \t\r\n]*:)")

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, str):
            return self._quote + arguments + self._quote
        if isinstance(arguments, list):
            return f"[{','.join(map(self.write, arguments))}]"
        if not isinstance(arguments, dict):
            return json.dumps(arguments)
        keys = sorted(arguments, key=str.lower)  # as Jinja's dictsort, which wrote the calls that the model learnt from
        spelled = (key if re.fullmatch(self._bare, key) else self.write(key) for key in keys)
        return (
            f"{{{','.join(f'{each}:{self.write(arguments[key])}' for each, key in zip(spelled, keys, strict=True))}}}"
        )

    def read(self, text: str, start: int, kinds: Kinds) -> tuple[str, int] | None:
        if not text.startswith("{", start):
            return None
        return read_value(text, start, self._token, lambda token: literal(token["key"] or token["string"]))

    def string(self, lark: Lark, text: Text) -> str:
        quote = self._markers.expression(self._quote)
        if self._markers.has_token(self._quote):
            return lark.rule(f"{quote} {RAW.terminal(lark, text)} {quote}")
        return lark.terminal(f"{quote} {RAW.terminal(lark, AllOf((text,), (containing(self._quote),)))} {quote}")

    def key(self, lark: Lark, text: Text, colon: str) -> str:
        """A bare key may hold a space, so it is one terminal with its colon."""
        quoted = super().key(lark, text, colon)
        if isinstance(text, Words) and not re.fullmatch(self._bare, text.words[0]):
            return quoted
        bare = text if isinstance(text, Words) else AllOf((text, found_in(f"^{self._bare}$")))
        return either([lark.terminal(f"{RAW.terminal(lark, bare)} {colon}"), quoted])

"""Write a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable

from qsample.text.grammar_source import matches_something

ANY_TEXT = "/(?s:.*)/"
NOTHING = '"a" & "b"'  # the body of a terminal that no text fits
# Bounded, or a model could pad its output until the context was full.
SPACE = r"[ \t\r\n]{0,8}(?:\n(?:[ ]{0,64}|\t{0,16}))?"
_TOKEN, _TRIAL_TOKEN = re.compile(r"<\[\d+\]>"), "<[256]>"
_NAME = re.compile(r"\b[Tr]\d+\b")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """Return a pattern for exactly this text."""
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


class Lark:
    """A grammar's rules and terminals. Equal ones are written once."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._trials: dict[str, bool] = {}

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def rule(self, body: str, attributes: str = "") -> str:
        return self._named("r", body, attributes)

    def reserve(self) -> str:
        """Return the name of a rule that may refer to itself. `define` gives it its body."""
        self._lines[name := f"r{len(self._lines)}"] = ""
        return name

    def define(self, name: str, body: str, attributes: str = "") -> None:
        self._lines[name] = f"{name}{attributes}: {body}"

    def source(self, start: str, is_trial: bool = False) -> str:
        """Return the grammar of the expression `start`. A trial runs on llguidance's vocabulary of bytes."""
        lines, waiting = {"start": f"start: {start}"}, [start]
        while waiting:
            for name in _NAME.findall(waiting.pop()):
                if name not in lines and name in self._lines:
                    lines[name] = self._lines[name]
                    waiting.append(lines[name])
        source = "\n".join(lines.values())
        return _TOKEN.sub(_TRIAL_TOKEN, source) if is_trial else source

    def is_inline_json(self, name: str) -> bool:
        return self._lines[name].startswith(f"{name}: %json")

    def matches_something(self, expression: str) -> bool:
        """Whether any text fits the expression. Raises ValueError if llguidance cannot follow it."""
        if expression not in self._trials:
            self._trials[expression] = matches_something(self.source(expression))
        return self._trials[expression]

    def _named(self, prefix: str, body: str, attributes: str = "") -> str:
        if (key := (prefix + attributes, body)) not in self._names:
            self._names[key] = f"{prefix}{len(self._lines)}"
            self.define(self._names[key], body, attributes)
        return self._names[key]

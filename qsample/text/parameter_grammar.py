"""Write the parameters that are grammars as Lark: `json_schema`, `regex`, `choices` and `grammar`."""

import json
import re
from typing import Any

from qsample.text import grammar_source
from qsample.text.grammar_source import NO_TOKENS
from qsample.text.lark import Lark, escaped
from qsample.text.markup import BLANKS
from qsample.text.notations.plain import Json, Layout
from qsample.text.schema.branches import Schema
from qsample.text.schema.rules import Rules

_AFTER_A_DOCUMENT = r"[ \t\r\n]{0,4}"
_GBNF = re.compile(r'(?:\s|#.*\n)*[^\s:"#]+\s*::=')  # the first rule tells the notation
_LARK_PARTS = re.compile(
    r"""
    (?P<blank>[ \t]*(?:(?:\#|//).*)?$)
    | "(?:\\.|[^"\\\n])*" | /(?:\\.|[^/\\])+/
    | (?P<token><[^<>\s]+>)
    | \b(?P<option>max_tokens|stop|temperature)[ \t]*=
    """,
    re.MULTILINE | re.VERBOSE,
)


def tried(name: str, text: str) -> dict[str, Any]:
    """Return the parameter's `source` for llguidance, once it has compiled. This runs in a confined process."""
    # Lark goes inside llguidance's JSON, or a text that starts with { would pass for that.
    source = json.dumps({"grammars": [{"lark_grammar": as_lark(name, text)}]})
    grammar_source.try_source(name, source)
    return {"source": source}


def as_lark(name: str, text: str) -> str:
    from llguidance import LLMatcher

    if name == "json_schema":
        lark = Lark()
        return lark.source(document(lark, text))
    try:
        if name == "grammar":
            return _users_grammar(text)
        source = LLMatcher.grammar_from_regex(text if name == "regex" else _one_of(json.loads(text)))
        return str(json.loads(source)["grammars"][0]["lark_grammar"])
    except ValueError as error:
        raise grammar_source.invalid(name, str(error)) from None
    except RecursionError:
        raise grammar_source.invalid(name, "it is nested too deeply") from None


def document(lark: Lark, text: str) -> str:
    """Return the expression for the documents of a JSON schema."""
    try:
        schema = json.loads(text)
        layout = _layout(schema.get("x-guidance") if isinstance(schema, dict) else None)
        rules = Rules(Schema(schema, is_strict=True), lark, Json(layout))
        if (value := rules.value(rules.schema.root)) is None:
            raise ValueError("no value fits")
    except grammar_source.SCHEMA_ERRORS as error:
        raise grammar_source.invalid("json_schema", grammar_source.reason_of(error)) from None
    return lark.rule(f"/{layout.space}/ {value} /{_AFTER_A_DOCUMENT}/") if layout == Layout() else value


def _layout(options: Any) -> Layout:
    """Return the layout that a schema's `x-guidance` asks for. It cannot switch enforcement off."""
    marks = {"whitespace_pattern": "", "item_separator": ",", "key_separator": ":"}
    if not isinstance(options, dict) or not options.keys() & {"whitespace_flexible", *marks}:
        return Layout()
    for key in marks.keys() & options.keys():
        if str(options[key]).strip(BLANKS) != marks[key]:
            raise ValueError(f"x-guidance.{key} could break the JSON. Leave it out, or use whitespace_flexible.")
    if options.get("whitespace_flexible"):
        return Layout()
    space, comma, colon = (escaped(options.get(key, mark and f"{mark} ")) for key, mark in marks.items())
    return Layout(space and f"(?:{space})?", comma, colon, is_plain=True)


def _users_grammar(text: str) -> str:
    from qsample.text import gbnf

    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    return gbnf.to_lark(text) if _GBNF.match(text) else _LARK_PARTS.sub(_checked_part, text)


def _checked_part(part: re.Match[str]) -> str:
    """Refuse what a mask on text cannot enforce. Drop comments, which llguidance 1.9 refuses between alternatives."""
    if part["token"] or part["option"]:
        line = part.string.count("\n", 0, part.start()) + 1
        reason = NO_TOKENS if part["token"] else f"a rule cannot have the option {part['option']}"
        raise ValueError(f"line {line}: {reason}")
    return "" if part["blank"] else part[0]


def _one_of(choices: list[str]) -> str:
    return "|".join("".join(f"\\x{{{ord(character):x}}}" for character in choice) or "()" for choice in choices)

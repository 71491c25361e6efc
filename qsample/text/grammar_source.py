"""Translates the parameters that are grammars for llguidance, and first tries compiling them in a child process."""

import json
import re
from collections.abc import Callable
from typing import Any

from qsample.errors import QsampleError
from qsample.text import confined

MAX_CHARACTERS = 1 << 16
# A document has one layout. With free whitespace, a model could pad it until the context was full.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ENFORCED = {"lenient": False, "coerce_one_of": False}  # whatever a schema's `x-guidance` says
JSON_OPTIONS = _LAYOUT | _ENFORCED
# Our wording for the errors in which llguidance names its own options or internals.
_ADVICE = {
    "coerce_one_of": "oneOf can be enforced only if its branches differ in type or in a const. Use anyOf instead.",
    "NoExtension": "this model's tokenizer has no token for what must come next.",
    **dict.fromkeys(("limits.", "too many expressions"), "it is too complex. Simplify it."),
}
_PLACE = re.compile(r"^(?:at )?(\d+)\(\d+\): ")  # a line and a column of Lark
_QUOTED_LINES = re.compile(r"\n +\d+ \| ")
NO_TOKENS = "a grammar describes text, and cannot name a token. Put text in double quotes."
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


class GrammarError(QsampleError):
    """A grammar cannot be compiled or followed. Only the request that has it fails."""


def as_text(name: str, value: Any) -> str:
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(name, str(error)) from None
    if len(text) > MAX_CHARACTERS:
        raise GrammarError(f"{name} has {len(text)} characters, and the limit is {MAX_CHARACTERS}", field=name)
    return text


def tried_source(name: str, trial: Callable[..., str], *arguments: str) -> str:
    """Run `trial` in a confined process, and return the grammar source that it gives."""
    try:
        return str(confined.call(trial, *arguments))
    except confined.Exceeded:
        raise GrammarError(f"{name} is too complex: it needs more than {confined.LIMITS}", field=name) from None
    except QsampleError as error:
        if error.field is None:  # the process failed, and not the grammar
            raise
        raise GrammarError(str(error), field=name) from None


def new_matcher(name: str, tokens: Any, source: str, what: str = "") -> Any:
    from llguidance import LLMatcher

    matcher = LLMatcher(tokens, source, log_level=0)
    matcher.compute_bitmask()  # some limits are met only here
    if matcher.is_error():
        raise invalid(name, matcher.get_error(), what)
    return matcher


def invalid(name: str, reason: str, what: str = "") -> GrammarError:
    """Make the error for the field `name`. If only a part of the field is at fault, `what` names that part."""
    place = _PLACE.match(reason) if name == "grammar" else None  # the user never sees the Lark of other fields
    line = f"line {place[1]}: " if place else ""
    return GrammarError(f"{what or name} is not valid: {line}{gist(reason)}", field=name)


def gist(message: str) -> str:
    """Shorten an error of llguidance's, which goes on to quote the grammar and the parser's state."""
    reason = _QUOTED_LINES.split(message.partition("<state>")[0])[0]
    short = " ".join(_PLACE.sub("", reason).split())[:300]
    return next((advice for word, advice in _ADVICE.items() if word in short), short)


def try_source(name: str, source: str, what: str = "") -> None:
    from llguidance import LLTokenizer

    new_matcher(name, LLTokenizer("byte"), source, what)


def try_parameter(name: str, text: str) -> str:
    from llguidance import LLMatcher

    try:
        if name == "json_schema":
            _check_layout(json.loads(text))
            source = LLMatcher.grammar_from_json_schema(text, _LAYOUT, _ENFORCED)  # type: ignore[arg-type]
        elif name == "grammar":  # `grammar_from_lark` would let a text that starts with { pass as llguidance's JSON
            source = json.dumps({"grammars": [{"lark_grammar": _as_lark(text)}]})
        else:
            source = LLMatcher.grammar_from_regex(text if name == "regex" else _one_of(json.loads(text)))
    except ValueError as error:
        raise invalid(name, str(error)) from None
    except RecursionError:
        raise invalid(name, "it is nested too deeply") from None
    try_source(name, source)
    return source


def _as_lark(text: str) -> str:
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


def _check_layout(schema: Any) -> None:
    """Refuse a schema whose `x-guidance` options change more than whitespace, which could break the JSON."""
    options = schema.get("x-guidance") if isinstance(schema, dict) else None
    for key, value in options.items() if isinstance(options, dict) else ():
        mark = {"item_separator": ",", "key_separator": ":", "whitespace_pattern": ""}.get(key)
        if mark is not None and str(value).strip(" \t\r\n") != mark:
            raise ValueError(f"x-guidance.{key} could break the JSON. Leave it out, or use whitespace_flexible.")

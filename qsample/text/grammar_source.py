"""Hand a grammar's source to llguidance, first in a child process, and word what it refuses."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from qsample.errors import QsampleError, first_line
from qsample.text import confined

MAX_CHARACTERS = 1 << 16
SECONDS_A_TOOL = 0.02  # of CPU time to compile, beside what any grammar has
SCHEMA_ERRORS = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError)
_TOO_COMPLEX = "it is too complex. Simplify it."
_NO_TOKEN = "this model's tokenizer has no token for what must come next."
# Our wording for the errors in which llguidance names its own options or internals.
_ADVICE = {
    "coerce_one_of": "oneOf can be enforced only if its branches differ in type or in a const. Use anyOf instead.",
    "NoExtension": _NO_TOKEN,
    **dict.fromkeys(("limits.", "too many expressions"), _TOO_COMPLEX),
}
_MOST_CHOICES = 1 << 14  # at one place in the grammar of a schema or of tools. llguidance's own limit is 2,000
_FUEL = 600_000  # for one of its masks: three times llguidance's own, since every character has several spellings
_PLACE = re.compile(r"^(?:at )?(\d+)\(\d+\): ")  # a line and a column of Lark
_QUOTED_LINES = re.compile(r"\n +\d+ \| ")
NO_TOKENS = "a grammar describes text, and cannot name a token. Put text in double quotes."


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


def tried_source(name: str, trial: Callable[..., dict[str, Any]], *arguments: str, tools: int) -> dict[str, Any]:
    """Run `trial` in a confined process, and return what it gives."""
    try:
        return dict(confined.call(trial, *arguments, seconds=confined.SECONDS + SECONDS_A_TOOL * tools))
    except confined.Exceeded as limits:
        raise GrammarError(f"{name} is too complex: it needs more than {limits}", field=name) from None
    except QsampleError as error:
        if error.field is None:  # the process failed, and not the grammar
            raise
        raise GrammarError(str(error), field=name) from None


def new_matcher(name: str, tokens: Any, source: str, what: str = "") -> Any:
    from llguidance import LLMatcher, LLParserLimits

    limits = (
        None
        if name in ("grammar", "regex", "choices")
        else LLParserLimits(max_items_in_row=_MOST_CHOICES, step_lexer_fuel=_FUEL)
    )
    matcher = LLMatcher(tokens, source, log_level=0, limits=limits)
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


def reason_of(error: Exception) -> str:
    """Word one of the `SCHEMA_ERRORS`."""
    return _TOO_COMPLEX if isinstance(error, RecursionError) else first_line(error)


def try_source(name: str, source: str, what: str = "") -> None:
    new_matcher(name, _bytes(), source, what)


def matches_something(source: str) -> bool:
    """Whether any text fits a grammar. Raises ValueError if llguidance cannot follow it."""
    from llguidance import LLMatcher

    matcher = LLMatcher(_bytes(), source, log_level=0)
    allowed = matcher.compute_bitmask()
    if matcher.is_error() and not re.search("NoExtension|[Uu]nsatisfiable", matcher.get_error()):
        raise ValueError(gist(matcher.get_error()))
    return not matcher.is_error() and any(allowed)


@cache
def _bytes() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")

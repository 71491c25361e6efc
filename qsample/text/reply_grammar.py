"""The grammar of a reply that may call tools: reasoning and text are free, and a call fits its tool's schema."""

import json
from collections.abc import Mapping

from qsample.bundle.reply_formats import ID, ReasoningFormat, ToolFormat
from qsample.errors import first_line
from qsample.text import grammar_source
from qsample.text.lark import ANY_TEXT, Lark, json_value, literal
from qsample.text.quoted_arguments import Rules
from qsample.text.tool_history import ID_PATTERN
from qsample.text.tools import Schema, ToolChoice
from qsample.text.turn import Turn

TOOLS = "tools"
_TRIAL_TOKEN = 256  # replaces every special token while a grammar is tried on llguidance's byte vocabulary


def describe(turn: Turn, markers: Mapping[str, int], document: str | None) -> str:
    """Serialize all that a reply's grammar depends on. The schema `document`, if any, replaces free text."""
    assert turn.tools is not None
    reasoning = turn.reasoning and vars(turn.reasoning)
    grammar_source.as_text(TOOLS, turn.tools.schemas)
    return json.dumps([turn.tools, vars(turn.tool_format), reasoning, turn.is_reasoning, markers, document])


def tried(description: str) -> str:
    """Return the Lark source for what `describe` wrote, once it has compiled. This runs in a confined process."""
    choice, form, reasoning, is_reasoning, markers, document = json.loads(description)
    choice = ToolChoice(*choice)
    turn = Turn(choice, ToolFormat(**form), reasoning and ReasoningFormat(**reasoning), is_reasoning)
    trial_markers = dict.fromkeys(markers, _TRIAL_TOKEN)
    schema = None if document is None else json.loads(document)
    schema = {} if schema is True else schema
    try:
        grammar_source.try_source(TOOLS, _source(turn, Lark(trial_markers), schema))
    except grammar_source.GrammarError:
        for name in choice.schemas:  # try each tool alone, to name the one at fault
            lark = Lark(trial_markers)
            alone = lark.source(_arguments(lark, turn.tool_format, name, choice.schemas[name]))
            grammar_source.try_source(TOOLS, alone, _schema_of(name))
        raise
    return _source(turn, Lark(markers), schema)


def _source(turn: Turn, lark: Lark, document: Schema | None) -> str:
    assert turn.tools is not None
    calls, reasoning = _calls(lark, turn.tool_format, turn.tools), turn.reasoning
    answer = _answer(lark, turn, calls, ANY_TEXT, document)
    if reasoning is None:
        return lark.source(answer)
    space = r"/\s{1,2}/?" if turn.tools.is_required else ""
    rest = f"{lark.up_to(lark.terminal(ANY_TEXT), reasoning.closing)} {space} {answer}"
    if turn.is_reasoning:
        return lark.source(rest)
    unreasoned = _answer(lark, turn, calls, _not_starting(lark, ANY_TEXT, reasoning.opening), document)
    return lark.source(f"{lark.sequence(reasoning.opening)} {rest} | {unreasoned}")


def _answer(lark: Lark, turn: Turn, calls: str, free: str, document: Schema | None) -> str:
    assert turn.tools is not None
    form = turn.tool_format
    has_prefix = lark.starts_with_token(form.optional_prefix)
    at_once = f"{lark.sequence(form.optional_prefix) + '?' if has_prefix else ''} {lark.sequence(form.opening)} {calls}"
    if turn.tools.is_required:
        return lark.rule(at_once)
    if document is not None:
        return lark.rule(f"{at_once} | {json_value(document)}")
    if form.at_start:
        return lark.rule(f"{at_once} | {lark.terminal(_not_starting(lark, free, form.opening))}")
    text = lark.terminal(free)
    return lark.rule(f"{lark.up_to(text, form.opening)} {calls} | {text}")


def _not_starting(lark: Lark, free: str, opening: str) -> str:
    return free if lark.starts_with_token(opening) else f"{free} & ~({literal(opening)} {ANY_TEXT})"


def _calls(lark: Lark, form: ToolFormat, choice: ToolChoice) -> str:
    """Return the rule for a reply's tool calls, from just after the format's opening marker."""
    before_id, has_id, after_id = form.middle.partition(ID)
    identity = f"/{ID_PATTERN}/ {lark.sequence(after_id)}" if has_id else ""
    each = [
        f"{lark.sequence(name + before_id)} {identity} {_arguments(lark, form, name, schema)}"
        for name, schema in choice.schemas.items()
    ]
    call = lark.rule(f"({' | '.join(each)}) {lark.sequence(form.tail)}")
    more = ""
    if choice.is_parallel and form.between is not None:
        between = lark.sequence(form.between)
        more = f"({between} {lark.sequence(form.head)} {call})*"
        if form.between.isspace():  # a model writes whitespace before stopping too, so that must not force a call
            more += f" {between}?"
    first = lark.sequence((form.before + form.head).removeprefix(form.opening))
    return lark.rule(f"{first} {call} {more} {lark.sequence(form.after)}")


def _arguments(lark: Lark, form: ToolFormat, name: str, schema: Schema) -> str:
    if not form.quote:
        return lark.rule(json_value(schema))
    try:
        return Rules(lark, schema, form.quote).value(schema)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise grammar_source.invalid(TOOLS, first_line(error), _schema_of(name)) from None


def _schema_of(name: str) -> str:
    return f"the schema of the tool {name}"

"""Find what a chat template does by rendering samples, since a fine-tune need not keep its family's ways."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from qsample.bundle.reply_formats import ARGUMENTS, NAME, ReasoningFormat, ToolFormat
from qsample.errors import QsampleError
from qsample.text.call_reading import CallPattern
from qsample.text.markup import Markers
from qsample.text.tool_history import GENERIC, ToolSupport, generic_prompt

Render = Callable[[dict[str, Any]], str]

_PLACE = {"type": "string", "description": "A city."}
_FUNCTION = {
    "name": "find_place",
    "description": "Finds a place on the map.",
    "parameters": {"type": "object", "properties": {"place": _PLACE}, "required": ["place"]},
}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "find_place", "arguments": {"place": "Lyon"}}}
_QUESTION = {"role": "user", "content": "Where?"}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "find_place", "tool_call_id": "a1b2c3d4e", "content": "On the river."}
_SYSTEM = {"role": "system", "content": "Be brief."}


class Candidates(NamedTuple):
    """The formats that a model might use. Its own come from the user's recipe."""

    own: Sequence[ToolFormat]
    built_in: Sequence[ToolFormat]
    own_reasoning: Sequence[ReasoningFormat]
    built_in_reasoning: Sequence[ReasoningFormat]


class SystemSupport(NamedTuple):
    """Which instructions a template shows. It refuses the others, or drops them in silence."""

    first: bool
    several: bool  # two system messages in a row
    later: bool  # one that follows other messages
    developer: bool


def reasoning_format(source: str, formats: Candidates) -> ReasoningFormat | None:
    candidates = (*formats.own_reasoning, *formats.built_in_reasoning)
    # A format with headers is known by its opening alone, since its closing may end any message.
    named = (form for form in candidates if form.opening in source or (form.closing in source and not form.answers))
    return next(named, None) or next(iter(formats.own_reasoning), None)


def system_support(render: Render) -> SystemSupport:
    second = {"role": "system", "content": "Be kind."}
    answer = {"role": "assistant", "content": "Here."}
    samples = [
        [second, _QUESTION],
        [_SYSTEM, second, _QUESTION],
        [_SYSTEM, _QUESTION, answer, second, _QUESTION],
        [second | {"role": "developer"}, _QUESTION],
    ]
    texts = [(messages, _tried(render, messages=messages)) for messages in samples]
    return SystemSupport(*(all(each["content"] in text for each in messages) for messages, text in texts))


def tool_support(render: Render, source: str, added_tokens: Collection[str], formats: Candidates) -> ToolSupport:
    tools = [{"type": "function", "function": _FUNCTION}]
    asking = _tried(render, messages=[_QUESTION], tools=tools)
    history = _tried(render, messages=[_QUESTION, _CALLING, _RESULT], tools=tools)
    shows_tools, shows_calls = str(_FUNCTION["description"]) in asking + history, "Lyon" in history
    written = (form for form in (*formats.own, *formats.built_in) if _has_call(history, form))
    if shows_tools and (form := next(written, None)) and not any(each.prompt for each in formats.own):
        both = _CALLING | {"content": "A moment.", "thinking": "Hm.", "reasoning_content": "Hm."}
        takes_both = bool(_tried(render, messages=[_QUESTION, both, _RESULT], tools=tools))
        return ToolSupport(
            replace(form, prompt=""), True, writes_calls=True, writes_results=True, takes_text_with_reasoning=takes_both
        )
    found = list(formats.own)
    if shows_tools and not shows_calls:  # its instructions show a call, or its tokenizer has a token for one
        usual = [form for form in formats.built_in if not form.at_start and not form.prompt]
        found += [form for form in usual if form.lead.removesuffix('"') in asking]
        found += [form for form in usual if form.opening in added_tokens]
    found += [form for form in formats.built_in if form.template_has and form.template_has in source]
    form = next(iter(found), GENERIC)
    if not (form.prompt or shows_tools):
        form = replace(form, prompt=generic_prompt(form))
    return ToolSupport(form, shows_calls, writes_results=not form.prompt and str(_RESULT["content"]) in history)


def _has_call(text: str, form: ToolFormat) -> bool:
    """Whether the text has the sample call. A template may write more after the arguments, such as Mistral's id."""
    begun, _, rest = form.call.partition(ARGUMENTS)
    syntax = replace(form, call=begun + ARGUMENTS) if form.notation == "json" and NAME not in rest else form
    pattern, opening = CallPattern(syntax, form.before, Markers({})), form.opening.strip()
    found = (pattern.read(text, at, {}) for at in range(len(text)) if text.startswith(opening, at))
    return any(call and call[0] == "find_place" and "".join(call[1].split()) == '{"place":"Lyon"}' for call in found)


def _tried(render: Render, **variables: Any) -> str:
    with suppress(QsampleError):
        return render(variables)
    return ""

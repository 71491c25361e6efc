"""Finds a chat template's tool format by rendering a sample call, since a fine-tune need not use its family's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qsample.bundle.reply_formats import ToolFormat
from qsample.errors import QsampleError
from qsample.text.tool_history import write_call

_PLACE = {"type": "string", "description": "A city."}
_TOOL = {
    "name": "find_place",
    "description": "Finds a place on the map.",
    "parameters": {"type": "object", "properties": {"place": _PLACE}, "required": ["place"]},
}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "find_place", "arguments": {"place": "Lyon"}}}
_CONVERSATION = [
    {"role": "user", "content": "Where?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "find_place", "tool_call_id": "a1b2c3d4e", "content": "There."},
]


class ToolSupport(NamedTuple):
    format: ToolFormat | None  # None if the template shows no tools, or writes calls in a way that is not known
    shows_calls: bool


def tool_support(render: Callable[[dict[str, Any]], str], formats: Sequence[ToolFormat]) -> ToolSupport:
    text = ""
    with suppress(QsampleError):
        text = render({"messages": _CONVERSATION, "tools": [{"type": "function", "function": _TOOL}]})
    found = (form for form in formats if form.before + write_call(form, _CALL) in text)
    return ToolSupport(next(found, None) if str(_TOOL["description"]) in text else None, "Lyon" in text)

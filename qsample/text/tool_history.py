"""Rewrites earlier tool calls and results for a chat template, or in the generic form (see docs/chat.md)."""

import json
import re
from contextlib import suppress
from typing import Any

import xxhash

from qsample.bundle.reply_formats import ARGUMENTS, ID, NAME, ToolFormat
from qsample.errors import ParameterError
from qsample.text import quoted_arguments
from qsample.text.messages import Message, text_of

ID_LENGTH = 9  # Mistral's templates refuse a call id of any other length
ID_PATTERN = f"[A-Za-z0-9]{{{ID_LENGTH}}}"
GENERIC = ToolFormat(
    f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>', opening="<tool_call>", between="\n"
)
_INSTRUCTIONS = """Functions:
{functions}

If a function helps, your reply must begin with <tool_call>, like this:
{example}"""


def short_id(of: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(of).encode())[:ID_LENGTH]


def has_calls(messages: list[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def write_call(form: ToolFormat, call: dict[str, Any]) -> str:
    """Write a tool call in this format, up to the end of its arguments and without the format's tail."""
    function = call["function"]
    arguments = function.get("arguments", {})
    spelled = quoted_arguments.write(arguments, form.quote) if form.quote else json.dumps(arguments, ensure_ascii=False)
    return form.head + function["name"] + form.middle.replace(ID, str(call.get("id"))) + spelled


def for_template(messages: list[Message], short_ids: bool) -> list[Message]:
    """Convert OpenAI's messages for a template: parse each call's arguments, and name each result's function."""

    def own_id(given: Any) -> Any:
        return short_id(given) if short_ids and not re.fullmatch(ID_PATTERN, str(given)) else given

    names: dict[str, str] = {}
    prepared = []
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            if not isinstance(message["tool_calls"], list):
                raise ParameterError(f"messages[{index}].tool_calls must be a list", field="messages")
            calls = [_call(call, f"messages[{index}].tool_calls") for call in message["tool_calls"]]
            names |= {str(call.get("id")): call["function"]["name"] for call in calls}
            calls = [call | {"id": own_id(call.get("id"))} if short_ids else call for call in calls]
            message = message | {"content": message.get("content", ""), "tool_calls": calls}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            message = {"name": names[str(given)]} | message if str(given) in names else message
            message = message | {"tool_call_id": own_id(given)} if short_ids else message
        if message.get("tool_calls") == []:  # Llama's template asks only whether the key is there
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        prepared.append(message)
    return prepared


def in_generic_form(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Write tools, calls and results as plain text. No system message is added, since some templates refuse one."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{text_of(message)}\n</tool_response>"
            earlier = [plain.pop()["content"]] if index and messages[index - 1]["role"] == "tool" else []
            message = {"role": "user", "content": "\n".join([*earlier, result])}
        elif message.get("tool_calls"):
            calls = [write_call(GENERIC, call) + GENERIC.tail for call in message["tool_calls"]]
            content = "\n".join(filter(None, [text_of(message), *calls]))
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        plain.append(message)
    if tools:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = GENERIC.call.replace(NAME, "NAME").replace(ARGUMENTS, "{...}")
        parts = [_INSTRUCTIONS.format(functions=functions, example=example), text_of(plain[0])]
        plain[0] = plain[0] | {"content": "\n\n".join(parts[::-1] if plain[0]["role"] == "system" else parts)}
    return plain


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ParameterError(f"each of {where} must have a function with a name", field="messages")
    if isinstance(arguments := function.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # another model may have written anything
            arguments = json.loads(arguments or "{}")
        function = {"name": function["name"], "arguments": arguments}
    return call | {"function": function}

"""Rewrite a conversation's tools, calls and results for a chat template, or write them where it would not."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import xxhash

from qsample.bundle.reply_formats import ARGUMENTS, NAME, ToolFormat
from qsample.errors import ParameterError
from qsample.text.markup import ID_LENGTH, ID_PATTERN, Markers
from qsample.text.messages import Message, text_of
from qsample.text.notations import notation_of

ASK_FOR_THE_ANSWER = "Using only these results, write the answer in a plain sentence."
_PLACEHOLDER = re.compile(r"\$(name|id|arguments|tools|functions|example|result)")


class ToolSupport(NamedTuple):
    """A model's format, and which parts of a conversation its template writes in that format."""

    format: ToolFormat  # it has a `prompt` unless the template shows the tools
    shows_calls: bool  # in any format
    writes_calls: bool = False
    writes_results: bool = False
    takes_text_with_reasoning: bool = True  # in a message that makes a call


def generic_prompt(form: ToolFormat) -> str:
    advice = f"If a function helps, your reply must begin with {form.opening.strip()}, like this:"
    return f"Functions:\n$functions\n\n{advice}\n$example"


_HERMES = ToolFormat(
    f'<tool_call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</tool_call>', opening="<tool_call>", between="\n"
)
GENERIC = replace(_HERMES, prompt=generic_prompt(_HERMES))


def short_id(of: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(of).encode())[:ID_LENGTH]


def has_calls(messages: list[Message]) -> bool:
    return any(message.get("tool_calls") for message in messages)


def for_template(messages: list[Message], support: ToolSupport) -> list[Message]:
    """Convert OpenAI's messages for a template: parse each call's arguments, and name each result's function."""
    short_ids = support.format.short_ids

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
            if message.get("thinking") and not support.takes_text_with_reasoning:
                thinking = "\n\n".join(filter(None, [str(message["thinking"]), text_of(message)]))
                message |= {"content": "", "thinking": thinking, "reasoning_content": thinking}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            message = {"name": names[str(given)]} | message if str(given) in names else message
            message = message | {"tool_call_id": own_id(given)} if short_ids else message
        if message.get("tool_calls") == []:  # Llama's template asks only whether the key is there
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        prepared.append(message)
    return _one_call_each(prepared) if support.format.between is None else prepared


def is_going_round(messages: list[Message]) -> bool:
    """Whether the latest calls have all been made before since the user last spoke, and gave the same results."""
    earlier: set[str] = set()
    latest: set[str] = set()
    calls: dict[str, Any] = {}
    for message in messages:
        if message["role"] == "tool":
            latest.add(
                json.dumps([calls.get(str(message.get("tool_call_id")), list(calls.values())), text_of(message)])
            )
        else:
            earlier, latest = set() if message["role"] == "user" else earlier | latest, set()
            calls = {str(call.get("id", at)): call["function"] for at, call in enumerate(message.get("tool_calls", []))}
    return bool(latest) and latest <= earlier


def written(
    messages: list[Message], tools: list[dict[str, Any]], support: ToolSupport, has_system: bool
) -> list[Message]:
    """Write as text what the template would not: the calls, their results, and the prompt that shows `tools`."""
    form = support.format
    plain: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and not support.writes_results:
            lines = [
                _filled(form.result, name=each.get("name", "The function"), result=text_of(each)) for each in group
            ]
            plain.append({"role": "user", "content": "\n".join(lines) + form.after_results})
        else:
            plain += (_with_calls_as_text(each, form) for each in group)
    if form.prompt:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = form.before + _filled(form.call, name="NAME", id="123456789", arguments=_example(form)) + form.after
        prompt = _filled(form.prompt, tools=json.dumps(tools, ensure_ascii=False), functions=functions, example=example)
        if plain[0]["role"] != "system" and has_system:
            return [{"role": "system", "content": prompt}, *plain]
        parts = [prompt, text_of(plain[0])]
        plain[0] = plain[0] | {"content": "\n\n".join(parts[::-1] if plain[0]["role"] == "system" else parts)}
    return plain


def as_plain_conversation(messages: list[Message]) -> list[Message]:
    """Make the results a part of what the user said. A model that is shown no tools would imitate earlier calls."""
    plain: list[Message] = []
    calls: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            call = next((each for each in calls if each.get("id") == message.get("tool_call_id")), None)
            called = str(message.get("name", "A function"))
            called += f" for {json.dumps(call['function'].get('arguments', {}), ensure_ascii=False)}" if call else ""
            line = f"{called} returned: {text_of(message)}"
            earlier = text_of(plain.pop()) if plain and plain[-1]["role"] == "user" else ""
            content = earlier if line in earlier.split("\n\n") else f"{earlier}\n\n{line}".lstrip()
            plain.append({"role": "user", "content": content})
        else:
            calls = message.get("tool_calls", [])
            if text_of(message) or not calls:
                plain.append({key: value for key, value in message.items() if key != "tool_calls"})
    if messages[-1]["role"] == "tool":
        plain[-1]["content"] += f"\n\n{ASK_FOR_THE_ANSWER}"
    return plain


def _example(form: ToolFormat) -> str:
    return "{...}" if form.notation == "json" else notation_of(form, Markers({})).write({"ARGUMENT": "VALUE"})


def _with_calls_as_text(message: Message, form: ToolFormat) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = notation_of(form, Markers({})).write(call["function"].get("arguments", {}))
        calls.append(_filled(form.call, name=call["function"]["name"], id=call.get("id"), arguments=arguments))
    content = "\n".join(filter(None, [text_of(message), form.before + (form.between or "").join(calls) + form.after]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _filled(text: str, **values: Any) -> str:
    return _PLACEHOLDER.sub(lambda found: str(values.get(found[1], found[0])), text)


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its result. Such a template refuses more, or drops them."""
    split: list[Message] = []
    waiting: list[dict[str, Any]] = []  # the calls that have yet to be written

    def take(result: Message | None = None) -> dict[str, Any]:
        """Take the call that a result answers, since results may come in any order. With no id, take the first."""
        ids, wanted = [call.get("id") for call in waiting], (result or {}).get("tool_call_id")
        return waiting.pop(ids.index(wanted) if wanted in ids else 0)

    for index, message in enumerate(messages):
        if message["role"] == "tool" and waiting and split[-1]["role"] == "tool":
            split.append({"role": "assistant", "content": "", "tool_calls": [take(message)]})
        elif message["role"] != "tool":
            split += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting)
            waiting = list(message.get("tool_calls", []))
            message = message | {"tool_calls": [take(*messages[index + 1 : index + 2])]} if waiting else message
        split.append(message)
    return split + [{"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting]


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ParameterError(f"each of {where} must have a function with a name", field="messages")
    if isinstance(arguments := function.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # another model may have written anything
            arguments = json.loads(arguments or "{}")
        function = {"name": function["name"], "arguments": arguments}
    return call | {"function": function}

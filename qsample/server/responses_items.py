"""The items in the `input` of a Responses request, and the chat messages that they become."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from qsample.server import unsupported
from qsample.server.content import Spoken, Text
from qsample.server.responses_options import Reasoning, TextOptions
from qsample.server.toolbox import Address, Toolbox
from qsample.server.tools import INPUT, ToolOrNamespace
from qsample.server.validation import Shape, by_type


class Item(Shape):
    ignored = frozenset(
        {"type", "id", "status", "phase", "caller", "async", "summary", "encrypted_content"}
        | {"async_", "parsed_arguments", "created_by"}  # left by the `openai` package in an item that is sent back
        | {"internal_chat_message_metadata_passthrough"}  # Codex
        | {"provider_specific_fields", "cache_control"}  # LiteLLM
    )


class MessageItem(Item, Spoken):
    role: Literal["system", "developer", "user", "assistant"]


class CallItem(Item):
    call_id: str
    namespace: str | None = None
    name: str


class FunctionCallItem(CallItem):
    arguments: str


class CustomCallItem(CallItem):
    input: str

    @property
    def arguments(self) -> dict[str, str]:
        return {INPUT: self.input}


class ResultItem(Item):
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    output: Text = ""

    def for_template(self, toolbox: Toolbox) -> dict[str, Any]:
        message = {"role": "tool", "content": self.output}
        if self.call_id is not None:  # then `Chat.encode` takes the name from the call
            message["tool_call_id"] = self.call_id
        elif self.name is not None:
            message["name"] = toolbox.function_name(Address(self.namespace, self.name))
        return message


class ReasoningItem(Item):
    content: Text = ""


class ToolsItem(Item):
    role: Literal["developer"] = "developer"
    tools: list[ToolOrNamespace] = Field([])


class UpdateItem(Item):
    """Settings that replace those of the request."""

    refused = unsupported.UPDATE_FIELDS

    reasoning: Reasoning = Reasoning()
    text: TextOptions | None = None


def _typed(item: object) -> object:
    """Give its type to a reference, which may come as a bare id."""
    is_bare_id = isinstance(item, dict) and [name for name in item if item[name] is not None] == ["id"]
    return {"type": "item_reference"} if is_bare_id else item


_KINDS: dict[str, type[Shape]] = {
    "message": MessageItem,
    "function_call": FunctionCallItem,
    "function_call_output": ResultItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": ResultItem,
    "reasoning": ReasoningItem,
    "additional_tools": ToolsItem,
    "configuration_update": UpdateItem,
}
AnyItem = Annotated[Item, by_type(_KINDS, default="message"), BeforeValidator(_typed)]


def without_earlier_reasoning(items: Sequence[Item]) -> list[Item]:
    """Leave out the reasoning that comes before the user's last message."""
    asked = (index for index, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user")
    last = max(asked, default=0)
    return [item for index, item in enumerate(items) if index >= last or not isinstance(item, ReasoningItem)]


def as_messages(items: Sequence[Item], toolbox: Toolbox) -> list[dict[str, Any]]:
    """Turn items into chat messages. The reasoning, text and calls of one reply become one message."""
    messages: list[dict[str, Any]] = []

    def reply(free: str = "") -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(free):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if isinstance(item, FunctionCallItem | CustomCallItem):
            function = {"name": toolbox.function_name(Address(item.namespace, item.name)), "arguments": item.arguments}
            reply().setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
        elif isinstance(item, ResultItem):
            messages.append(item.for_template(toolbox))
        elif isinstance(item, ReasoningItem) and item.content:
            message = reply("content")
            message["reasoning"] = "\n".join(filter(None, [message.get("reasoning"), item.content]))
        elif isinstance(item, MessageItem) and item.role == "assistant":
            reply("content")["content"] = item.content
        elif isinstance(item, MessageItem):
            messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
    return messages

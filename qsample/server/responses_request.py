"""A request of the Responses API. Nothing is stored, so its `input` is the whole conversation."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, JsonValue, Tag, model_validator

from qsample.runtime.preparation import Preparation, Prompt
from qsample.server.chat_request import ConversationRequest, Effort, text_in_parts
from qsample.server.errors import ApiError
from qsample.server.requests import JsonSchema
from qsample.server.validation import Shape, expecting

_LOGPROBS = "message.output_text.logprobs"
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "text")
_NAMES = {"max_tokens": "max_output_tokens", "json_schema": "text.format", "reasoning_effort": "reasoning.effort"}

Text = Annotated[str, text_in_parts(*_TEXT_PARTS), expecting("a string or a list of text parts")]


class Item(Shape):
    type: str = "message"
    id: JsonValue = None
    status: JsonValue = None


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text
    phase: JsonValue = None


class CallItem(Item):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: JsonValue = None


class ResultItem(Item):
    call_id: str
    output: Text = ""


class ReasoningItem(Item):
    content: Text = ""
    summary: JsonValue = None


def _kind(item: Any) -> Any:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


AnyItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        _kind,
        custom_error_type="item",
        custom_error_message="Its type should be message, function_call, function_call_output or reasoning",
    ),
]


class Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("has a schema if, and only if, its type is json_schema")
        return self


class TextOptions(Shape):
    format: Format = Format(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(Shape):
    effort: Effort | None = None
    summary: JsonValue = None  # ignored, since the reply holds the whole reasoning


class StreamOptions(Shape):
    include_obfuscation: JsonValue = None


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(ConversationRequest):
    input: Annotated[list[AnyItem], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: JsonValue = None  # checked as max_tokens
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field([])
    stream_options: StreamOptions | None = None
    metadata: JsonValue = None
    max_tool_calls: JsonValue = None  # ignored: it limits built-in tools, and there are none

    def encode(self, preparation: Preparation) -> list[Prompt]:
        return self._encode_chat(preparation, self._messages(), self.reasoning.effort)

    def _messages(self) -> list[dict[str, Any]]:
        """Turn the input into chat messages. The reasoning, text and calls of one turn become one message."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def reply(free: str = "") -> dict[str, Any]:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(free):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            if isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                reply().setdefault("tool_calls", []).append(
                    {"id": item.call_id, "type": "function", "function": function}
                )
            elif isinstance(item, ResultItem):
                messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            elif isinstance(item, ReasoningItem):
                reply("content")["reasoning"] = item.content
            elif item.role == "assistant":
                reply("content")["content"] = item.content
            else:
                messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
        return messages

    def name_of(self, field: str | None) -> str | None:
        return "input" if field in ("prompt", "messages") else _NAMES.get(field or "", field)

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if self.params.n > 1 or self.params.prompt_logprobs is not None:
            name = "n" if self.params.n > 1 else "prompt_logprobs"
            raise ApiError(400, f"{name} has no place in a response", name, "unsupported_parameter")
        return self

    def _schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.text.format.type == "json_object" else self.text.format.definition

    def _sampling_fields(self) -> dict[str, Any]:
        fields = super()._sampling_fields()
        self._alias(fields, "max_tokens", "max_output_tokens", self.max_output_tokens)
        if self.top_logprobs or _LOGPROBS in self.include:
            fields["logprobs"] = self.top_logprobs
        return fields

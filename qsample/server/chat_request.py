"""The request of `/v1/chat/completions`, and what it shares with the other requests that hold a conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from qsample.limits import TOP_LOGPROBS
from qsample.runtime.preparation import Preparation, Prompt
from qsample.server.errors import ApiError
from qsample.server.requests import ApiRequest, ChoicesRequest
from qsample.server.validation import Shape, expecting
from qsample.text.chat import ChatOptions
from qsample.text.turn import ChatPrompt

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def text_in_parts(*types: str) -> BeforeValidator:
    """Make a validator that joins a list of text parts, of these types, into one string."""

    def is_text(part: object) -> bool:
        return isinstance(part, dict) and part.get("type") in types and isinstance(part.get("text"), str)

    def join(content: object) -> object:
        if isinstance(content, list) and all(map(is_text, content)):
            return "\n".join(part["text"] for part in content)
        return content

    return BeforeValidator(join)


class Function(Shape):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: JsonValue = Field(None, exclude=True)


class ToolCall(Shape):
    id: str
    type: Literal["function"] = "function"
    function: Function
    index: JsonValue = Field(None, exclude=True)


class Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = None
    content: Annotated[str, text_in_parts("text"), expecting("a string or a list of text parts")]
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # What the `openai` client leaves in a reply that is sent back. They repeat or annotate the content.
    parsed: JsonValue = Field(None, exclude=True)
    annotations: JsonValue = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _may_lack_content(cls, data: object) -> object:
        if isinstance(data, dict) and any(map(data.get, ("tool_calls", "reasoning", "reasoning_content"))):
            return data | {"content": data.get("content") or ""}
        return data

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class Templated(Shape):
    """The fields that shape a conversation's prompt. The tools are checked later, by `Chat.encode`."""

    tools: JsonValue = None
    tool_choice: JsonValue = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def render(self, preparation: Preparation, messages: list[Any], effort: str | None = None) -> ChatPrompt:
        variables: dict[str, Any] = {"add_generation_prompt": self.add_generation_prompt}
        if effort is not None:
            variables["enable_thinking"] = effort != "none"
        if effort not in (None, "none"):
            variables["reasoning_effort"] = effort
        options = ChatOptions(
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            variables | self.chat_template_kwargs,
            self.continue_final_message,
        )
        return preparation.chat.encode(messages, options)


class ConversationRequest(Templated, ApiRequest):
    model_config = ApiRequest.model_config

    top_logprobs: int = Field(0, ge=0, le=TOP_LOGPROBS)

    def _encode_chat(self, preparation: Preparation, messages: list[Any], effort: str | None) -> list[Prompt]:
        if effort not in (None, "none") and preparation.chat.reasoning is None:
            param = self.name_of("reasoning_effort")
            raise ApiError(400, f"{param} is not supported: this model does not reason", param, "unsupported_parameter")
        return [self.render(preparation, messages, effort)]


class ChatRequest(ConversationRequest, ChoicesRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: JsonValue = None  # checked as max_tokens
    logprobs: bool = False
    reasoning_effort: Effort | None = None

    def encode(self, preparation: Preparation) -> list[Prompt]:
        return self._encode_chat(preparation, [each.for_template() for each in self.messages], self.reasoning_effort)

    def name_of(self, field: str | None) -> str | None:
        if field == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return "messages" if field == "prompt" else super().name_of(field)

    def _sampling_fields(self) -> dict[str, Any]:
        fields = super()._sampling_fields()
        self._alias(fields, "max_tokens", "max_completion_tokens", self.max_completion_tokens)
        if self.logprobs:
            fields["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return fields

"""The request of `/v1/chat/completions`, and what it shares with the other requests that hold a conversation."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from qsample.limits import TOP_LOGPROBS
from qsample.runtime.preparation import Preparation, Prompt
from qsample.server import unsupported
from qsample.server.content import Spoken
from qsample.server.errors import ApiError
from qsample.server.requests import ApiRequest, ChoicesRequest
from qsample.server.toolbox import Toolbox
from qsample.server.tools import INPUT, Tool
from qsample.server.validation import Shape, by_type, unsupported_value
from qsample.text.chat import ChatOptions
from qsample.text.turn import ChatPrompt

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Shape):
    ignored = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = "{}"


class Custom(Shape):
    name: str
    input: str


class ToolCall(Shape):
    ignored = frozenset({"type", "index", "provider_specific_fields", "cache_control"})

    id: str


class FunctionCall(ToolCall):
    function: Function


class CustomCall(ToolCall):
    custom: Custom

    @property
    def function(self) -> Function:
        return Function(name=self.custom.name, arguments={INPUT: self.custom.input})


AnyCall = Annotated[
    FunctionCall | CustomCall, by_type({"function": FunctionCall, "custom": CustomCall}, default="function")
]


class Message(Spoken):
    ignored = frozenset(
        {"parsed", "annotations"}  # left by the `openai` package in a reply that is sent back
        | {"provider_specific_fields", "thinking_blocks", "cache_control"}  # LiteLLM
    )
    refused = unsupported.MESSAGE_FIELDS

    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[AnyCall] = Field([])
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_role(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("role") == "function":
            raise unsupported_value("role", "function", unsupported.Reason.REPLACED)
        return data

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        message: dict[str, Any] = {"role": role, "content": self.content}
        if isinstance(self.content, str):
            message["content"] = "\n".join(filter(None, [self.content, self.refusal]))
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": call.function.model_dump()} for call in self.tool_calls
            ]
        return message | self.model_dump(exclude={*message, "refusal", "tool_calls"}, exclude_none=True)


class Templated(Shape):
    """The fields that shape a conversation's prompt."""

    tools: list[Tool] = Field([])
    tool_choice: JsonValue = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def render(self, preparation: Preparation, messages: list[Any], effort: str | None = None) -> ChatPrompt:
        variables: dict[str, Any] = {"add_generation_prompt": self.add_generation_prompt}
        if effort is not None:
            variables["enable_thinking"] = effort != "none"
        if effort not in (None, "none"):
            variables["reasoning_effort"] = effort
        options = ChatOptions(
            self.toolbox.functions(),
            self.toolbox.choice(self.tool_choice),
            self.parallel_tool_calls,
            variables | self.chat_template_kwargs,
            self.continue_final_message,
        )
        return preparation.chat.encode(messages, options)


class ConversationRequest(Templated, ApiRequest):
    model_config = ApiRequest.model_config

    top_logprobs: int = Field(0, ge=0, le=TOP_LOGPROBS)

    def _encode_chat(self, preparation: Preparation, messages: list[Any], effort: str | None) -> ChatPrompt:
        if effort not in (None, "none") and preparation.chat.reasoning is None:
            param = str(self.name_of("reasoning_effort"))
            raise ApiError(400, unsupported.Reason.NO_REASONING.refusing(param), param, "unsupported_parameter")
        return self.render(preparation, messages, effort)


class ChatRequest(ConversationRequest, ChoicesRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: JsonValue = None  # checked as max_tokens
    logprobs: bool = False
    reasoning_effort: Effort | None = None

    def encode(self, preparation: Preparation, context: int) -> list[Prompt]:
        return [self._encode_chat(preparation, [each.for_template() for each in self.messages], self.reasoning_effort)]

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

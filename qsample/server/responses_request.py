"""A request of the Responses API. Nothing is stored, so its `input` is the whole conversation."""

from functools import cached_property, partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from qsample.runtime.preparation import Preparation, Prompt
from qsample.server import unsupported
from qsample.server.chat_request import ConversationRequest
from qsample.server.errors import ApiError
from qsample.server.responses_items import AnyItem, ToolsItem, UpdateItem, as_messages, without_earlier_reasoning
from qsample.server.responses_options import LOGPROBS, CacheOptions, Include, Reasoning, StreamOptions, TextOptions
from qsample.server.toolbox import Toolbox
from qsample.server.tools import ToolOrNamespace
from qsample.text.truncation import fitting, longest_prompt

_NAMES = {"max_tokens": "max_output_tokens", "json_schema": "text.format", "reasoning_effort": "reasoning.effort"}


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(ConversationRequest):
    # Each of these sets up something that is refused by itself, such as built-in tools or images.
    ignored = ConversationRequest.ignored | {"max_tool_calls", "image", "background_options", "storage_routing"}
    refused = unsupported.RESPONSES_FIELDS

    input: Annotated[list[AnyItem], BeforeValidator(_as_items)] = Field([])
    instructions: str | None = None
    tools: list[ToolOrNamespace] = Field([])  # type: ignore[assignment]  # a chat has no namespaces
    max_output_tokens: JsonValue = None  # checked as max_tokens
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[Include] = Field([])
    stream_options: StreamOptions | None = None
    prompt_cache_options: CacheOptions | None = None
    metadata: JsonValue = None

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools])

    def encode(self, preparation: Preparation, context: int) -> list[Prompt]:
        items = without_earlier_reasoning(self.input) if self.reasoning.context == "current_turn" else self.input
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = instructions + as_messages(items, self.toolbox)
        if not messages:
            raise ApiError(400, "input must be given, and hold a message", "input")
        encode = partial(self._encode_chat, preparation, effort=self.reasoning.effort)
        if self.truncation == "auto":
            return [fitting(messages, encode, longest_prompt(context, self.params))]
        return [encode(messages)]

    def name_of(self, field: str | None) -> str | None:
        return "input" if field in ("prompt", "messages") else _NAMES.get(field or "", field)

    @model_validator(mode="after")
    def _apply_updates(self) -> Self:
        """This comes before any other validator that reads `params`, which is computed once."""
        for update in (item for item in self.input if isinstance(item, UpdateItem)):
            if update.reasoning.effort is not None:
                self.reasoning = self.reasoning.model_copy(update={"effort": update.reasoning.effort})
            if update.text is not None:
                self.text = self.text.model_copy(update={"format": update.text.format})
        return self

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if self.params.n > 1 or self.params.prompt_logprobs is not None:
            name = "n" if self.params.n > 1 else "prompt_logprobs"
            raise ApiError(400, unsupported.Reason.OTHER_ROUTE.refusing(name), name, "unsupported_parameter")
        return self

    def _schema(self) -> dict[str, Any] | None:
        return self.text.format.enforced_schema()

    def _sampling_fields(self) -> dict[str, Any]:
        fields = super()._sampling_fields()
        self._alias(fields, "max_tokens", "max_output_tokens", self.max_output_tokens)
        if self.top_logprobs or LOGPROBS in self.include:
            fields["logprobs"] = self.top_logprobs
        return fields

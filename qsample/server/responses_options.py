"""The groups of options in a Responses request."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, model_validator

from qsample.server import unsupported
from qsample.server.chat_request import Effort
from qsample.server.requests import JsonSchema
from qsample.server.validation import Shape

LOGPROBS = "message.output_text.logprobs"
# The other values ask for details of things that a response never holds.
Include = Literal[
    "message.output_text.logprobs",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]


class Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("has a schema if, and only if, its type is json_schema")
        return self

    def enforced_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.type == "json_object" else self.definition


class TextOptions(Shape):
    format: Format = Format(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"  # only repeated in the response


class Reasoning(Shape):
    ignored = frozenset({"summary", "generate_summary"})  # the response holds the whole reasoning
    refused = unsupported.REASONING_FIELDS

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class StreamOptions(Shape):
    ignored = frozenset({"include_obfuscation", "include_usage", "reasoning_summary_delivery"})


class CacheOptions(Shape):
    model_config = ConfigDict(extra="ignore")
    refused = unsupported.CACHE_FIELDS

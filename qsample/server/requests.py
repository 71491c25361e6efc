"""OpenAI's shapes for a request. Each field is honoured, known to be harmless, or refused by name."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import AliasChoices, ConfigDict, Field, JsonValue, model_validator

from qsample.errors import ParameterError, QsampleError
from qsample.params import GRAMMARS, NAMES, SamplingParams, unknown_name, updated
from qsample.runtime.preparation import Preparation
from qsample.runtime.preparation import Prompt as Encodable
from qsample.server import unsupported
from qsample.server.errors import ApiError
from qsample.server.limits import MAX_CHOICES
from qsample.server.validation import Shape, expecting
from qsample.text.turn import ChatPrompt


class StreamOptions(Shape):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Shape):
    # pydantic has a method named schema, which is also why the `openai` package dumps this field as `schema_`.
    definition: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("schema", "schema_"), serialization_alias="schema"
    )
    name: JsonValue = None
    description: JsonValue = None
    strict: JsonValue = None


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type of that name")
        return self

    def enforced_schema(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.definition or {}
        return {"type": "object"} if self.type == "json_object" else None


Prompt = str | list[Any]  # the runtime checks token ids, against the vocabulary
_FORMATS = "of the type text or json_object, or json_schema with an object as its schema"


class ApiRequest(Shape):
    """What the endpoints share. The sampling parameters are the extra fields, which `SamplingParams` checks."""

    model_config = ConfigDict(extra="allow")
    ignored = frozenset(
        {"user", "safety_identifier", "metadata", "client_metadata", "store", "service_tier", "access_programs"}
        | {"prompt_cache_options", "prompt_cache_retention", "prediction", "verbosity"}  # hints
        | {"parallel_tool_calls"}  # ignored only in a completion, which has no tools
    )
    refused = unsupported.REQUEST_FIELDS
    default_max_tokens: ClassVar[int | None] = None

    model: str
    stream: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    cache_salt: str | None = None
    prompt_cache_key: str | None = None

    @abstractmethod
    def encode(self, preparation: Preparation, context: int) -> Sequence[Encodable]:
        """Return the prompts. `context` is the most tokens that a prompt and its output can have together."""

    @abstractmethod
    def _schema(self) -> dict[str, Any] | None: ...

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def slots(self) -> int:
        return self.prompt_count * max(self.params.n, self.params.num_beams)

    def truncated(self, prompt: Encodable, preparation: Preparation) -> Encodable:
        """Keep the prompt's last `truncate_prompt_tokens` tokens; for -1, as many as leave room for `max_tokens`."""
        most = self.truncate_prompt_tokens
        if most is None:
            return prompt
        if most == 0:
            raise ApiError(400, "truncate_prompt_tokens must be -1, or 1 or more", "truncate_prompt_tokens")
        if most < 0:
            most = max(1, preparation.manifest.max_context - (self.params.max_tokens or 1))
        ids = list(preparation.tokenized(prompt)[-most:])
        return prompt.with_ids(ids) if isinstance(prompt, ChatPrompt) else ids

    @property
    def wants_no_tokens(self) -> bool:
        """Whether `max_tokens` is 0, which OpenAI allows and `SamplingParams` does not."""
        fields = self._sampling_fields()
        return type(fields.get("max_tokens")) is int and fields["max_tokens"] == 0 and not fields.get("min_tokens")

    @cached_property
    def params(self) -> SamplingParams:
        try:
            fields = self._sampling_fields()
            if self.wants_no_tokens:
                fields["max_tokens"] = 1
            if isinstance(stop := fields.get("stop"), str | list):  # clients send an empty string for no stop
                fields["stop"] = [each for each in ([stop] if isinstance(stop, str) else stop) if each != ""]
            params = updated(SamplingParams(), fields)
            if params.max_tokens is None and self.default_max_tokens:
                params = updated(params, {"max_tokens": max(self.default_max_tokens, params.min_tokens or 0)})
            return params
        except ParameterError as error:
            raise self.refusal(error) from None

    def refusal(self, error: QsampleError) -> ApiError:
        code = error.code if error.code in ("context_length_exceeded", "reply_too_large") else None
        return ApiError(400, str(error), self.name_of(error.field), code)

    def name_of(self, field: str | None) -> str | None:
        """Return the name that this endpoint gives to one of the library's fields."""
        return field

    @classmethod
    def is_given(cls, name: str, value: object) -> bool:
        return value is not None

    @staticmethod
    def _alias(fields: dict[str, Any], name: str, alias: str, value: object) -> None:
        if value is not None and fields.setdefault(name, value) != value:
            raise ApiError(400, f"{name} and {alias} disagree", alias)

    def _sampling_fields(self) -> dict[str, Any]:
        fields = dict(self.model_extra or {})
        for name in fields:
            if name not in NAMES:
                raise ApiError(400, unknown_name(name[:60], NAMES, "field"), name[:60], "unknown_parameter")
        schema = self._schema()
        if schema is None:
            return fields
        for name in GRAMMARS:
            if name in fields:
                own = self.name_of("json_schema")
                raise ApiError(400, f"{own} cannot be combined with {name}", own)
        return fields | {"json_schema": schema}


class ChoicesRequest(ApiRequest):
    """A request whose reply is a list of choices: a completion or a chat."""

    stream_options: StreamOptions | None = None
    response_format: Annotated[ResponseFormat | None, expecting(_FORMATS)] = None
    best_of: JsonValue = None

    def name_of(self, field: str | None) -> str | None:
        return "response_format" if field == "json_schema" and self._schema() is not None else field

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.best_of not in (None, self.params.n):
            message = unsupported.Reason.BEAMS.refusing("a best_of other than n")
            raise ApiError(400, message, "best_of", "unsupported_parameter")
        if self.stream and "prompt_logprobs" in (self.model_extra or {}):
            raise ApiError(400, "prompt_logprobs cannot be streamed, though echo can", "prompt_logprobs")
        choices = self.prompt_count * self.params.n
        if choices > MAX_CHOICES:
            message = f"a request may ask for {MAX_CHOICES} choices (prompts times n), got {choices}"
            raise ApiError(400, message, "prompt" if self.prompt_count > MAX_CHOICES else "n")
        return self

    def _schema(self) -> dict[str, Any] | None:
        return None if self.response_format is None else self.response_format.enforced_schema()


class CompletionRequest(ChoicesRequest):
    default_max_tokens = 16  # as at OpenAI

    prompt: Annotated[
        str | Annotated[list[int] | list[Prompt], Field(min_length=1)],
        expecting("a string, a list of token ids, or a non-empty list of either"),
    ]
    echo: bool = False

    @property
    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return cast(list[Prompt], self.prompt)

    @property
    def prompt_count(self) -> int:
        return len(self.prompts)

    def encode(self, preparation: Preparation, context: int) -> list[Prompt]:
        return self.prompts

    def name_of(self, field: str | None) -> str | None:
        is_echos = field == "prompt_logprobs" and field not in (self.model_extra or {})
        return "echo" if is_echos else super().name_of(field)

    def _sampling_fields(self) -> dict[str, Any]:
        fields = super()._sampling_fields()
        if self.echo:
            self._alias(fields, "prompt_logprobs", "logprobs", fields.get("logprobs"))
        return fields


def check_model(name: object, *served_names: str) -> None:
    if name in served_names:
        return
    served = f"this server has {', '.join(map(repr, served_names)):.1000}"
    if not isinstance(name, str):
        raise ApiError(400, f"model must be given, as a string; {served}", "model")
    raise ApiError(404, f"the model {name!r:.200} does not exist; {served}", "model", "model_not_found")

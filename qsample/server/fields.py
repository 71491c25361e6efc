"""From the fields of a request to an order. Each field is honoured, known to be harmless, or refused by name."""

import re
from dataclasses import dataclass
from typing import Any

from qsample.errors import ParameterError, QsampleError
from qsample.params import GRAMMARS, NAMES, SamplingParams, check_int, unknown_name, updated
from qsample.server.errors import ApiError
from qsample.server.limits import MAX_CHOICES
from qsample.signature import TOP_LOGPROBS

COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens, outside chat
_HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "prediction",  # a hint for speed
    "parallel_tool_calls",  # there are no tools to call
}
# Unsupported fields of OpenAI's and vLLM's, with the values of each that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "prompt_logprobs": (),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Order:
    chat: bool
    prompts: list[Any]  # texts or lists of ids; in a chat, one conversation
    params: SamplingParams
    stream: bool
    include_usage: bool
    spellings: dict[str, str]  # the caller's name for each thing that the library's errors may mention

    @property
    def slots(self) -> int:
        return len(self.prompts) * max(self.params.n, self.params.num_beams)


def read_order(body: dict[str, Any], chat: bool, served_name: str) -> Order:
    fields = {name: value for name, value in body.items() if value is not None and name not in _HARMLESS}
    check_model(fields.pop("model", None), served_name)
    spellings = {name: name for name in NAMES if name in fields} | {"prompt": "messages" if chat else "prompt"}
    stream = _flag("stream", fields.pop("stream", False))
    include_usage = _include_usage(fields.pop("stream_options", None), stream)
    prompts = [_messages(fields.pop("messages", None))] if chat else _prompts(fields.pop("prompt", None))
    best_of = fields.pop("best_of", None)
    if (schema := _schema(fields.pop("response_format", {"type": "text"}))) is not None:
        if rival := next((name for name in GRAMMARS if name in fields), None):
            raise ApiError(400, f"response_format cannot be combined with {rival}", "response_format")
        fields["json_schema"], spellings["json_schema"] = schema, "response_format"
    if chat:
        _rename_chat_fields(fields, spellings)
    _drop_neutral(fields)

    try:
        params = updated(SamplingParams(), fields)
        if not chat and params.max_tokens is None:
            params = updated(params, {"max_tokens": max(COMPLETION_TOKENS, params.min_tokens or 0)})
    except ParameterError as error:
        raise refusal(error, spellings) from None
    if best_of not in (None, params.n):
        raise ApiError(400, "best_of is not supported, unless it equals n", "best_of", "unsupported_parameter")
    if (count := len(prompts) * params.n) > MAX_CHOICES:
        message = f"a request may ask for {MAX_CHOICES} choices (prompts times n), got {count}"
        raise ApiError(400, message, "prompt" if len(prompts) > MAX_CHOICES else "n")
    return Order(chat, prompts, params, stream, include_usage, spellings)


def check_model(name: Any, served_name: str) -> None:
    if not isinstance(name, str):
        raise ApiError(400, f"model must be given, as a string; this server has {served_name!r}", "model")
    if name != served_name:
        message = f"the model {name!r:.200} does not exist; this server has {served_name!r}"
        raise ApiError(404, message, "model", "model_not_found")


def refusal(error: QsampleError | str, spellings: dict[str, str]) -> ApiError:
    """The library's errors name the parameter at fault before any other."""
    named = (spellings[word] for word in re.findall(r"\w+", str(error)) if word in spellings)
    return ApiError(400, str(error), next(named, None))


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ApiError(400, f"{name} must be true or false, got {value!r:.60}", name)
    return value


def _object(name: str, value: Any, known: tuple[str, ...]) -> dict[str, Any]:
    """Without its nulls and empty lists, which clients leave in a message that they send back."""
    if not isinstance(value, dict):
        raise ApiError(400, f"{name} must be an object, got {value!r:.60}", name)
    given = {key: item for key, item in value.items() if item not in (None, [])}
    for key in given:
        if key not in known:
            raise ApiError(400, f"{name}.{key:.60} is not supported", f"{name}.{key:.60}", "unsupported_parameter")
    return given


def _include_usage(options: Any, stream: bool) -> bool:
    if options is None:
        return False
    if not stream:
        raise ApiError(400, "stream_options needs stream to be true", "stream_options")
    options = _object("stream_options", options, ("include_usage", "include_obfuscation"))
    return _flag("stream_options.include_usage", options.get("include_usage", False))


def _prompts(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list) and prompt:
        if all(type(item) is int for item in prompt):
            return [prompt]
        if all(isinstance(item, str | list) for item in prompt):
            return prompt
    raise ApiError(400, "prompt must be a string, a list of token ids, or a non-empty list of either", "prompt")


def _messages(messages: Any) -> list[dict[str, str]]:
    if not isinstance(messages, list) or not messages:
        raise ApiError(400, "messages must be a non-empty list", "messages")
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _message(name: str, message: Any) -> dict[str, str]:
    message = _object(name, message, ("role", "content", "name"))
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise ApiError(400, f"{name}.role must be one of {', '.join(_ROLES)}, got {role!r:.60}", f"{name}.role")
    if not isinstance(message.get("name", ""), str):
        raise ApiError(400, f"{name}.name must be a string", f"{name}.name")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ApiError(400, f"{name}.content must be a string or a list of text parts", f"{name}.content")
    return message | {"role": _ROLES[role], "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _schema(response_format: Any) -> dict[str, Any] | None:
    match _object("response_format", response_format, ("type", "json_schema")):
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": wrapper}:
            wrapper = _object("response_format.json_schema", wrapper, ("name", "description", "schema", "strict"))
            if isinstance(schema := wrapper.get("schema", {}), dict):
                return schema
    message = "response_format must have the type text or json_object, or json_schema with an object as its schema"
    raise ApiError(400, message, "response_format")


def _rename_chat_fields(fields: dict[str, Any], spellings: dict[str, str]) -> None:
    if (limit := fields.pop("max_completion_tokens", None)) is not None:
        if fields.setdefault("max_tokens", limit) != limit:
            raise ApiError(400, "max_tokens and max_completion_tokens disagree", "max_completion_tokens")
        spellings["max_tokens"] = "max_completion_tokens"
    try:
        alternatives = check_int("top_logprobs", fields.pop("top_logprobs", 0), 0, TOP_LOGPROBS)
    except ParameterError as error:
        raise ApiError(400, str(error), "top_logprobs") from None
    if _flag("logprobs", fields.pop("logprobs", False)):
        fields["logprobs"] = alternatives
    elif alternatives:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")


def _drop_neutral(fields: dict[str, Any]) -> None:
    for name in [name for name in fields if name not in NAMES]:
        if name not in _NEUTRAL:
            raise ApiError(400, unknown_name(name[:60], NAMES, "field"), name[:60], "unknown_parameter")
        if fields.pop(name) not in _NEUTRAL[name]:
            raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")

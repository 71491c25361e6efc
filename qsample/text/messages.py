"""Checks a caller's conversation, and converts it to the plain data that a chat template may see."""

import dataclasses
import itertools
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qsample.errors import ParameterError

MAX_DEPTH = 64
MAX_VALUES = 1 << 17
Messages = Sequence[Any]  # each message is a mapping, a dataclass or a pydantic model
Message = dict[str, Any]
IMAGE = {"type": "image"}  # a part, once `without_images` has taken its image
IMAGE_IN_TEXT = f"{secrets.randbelow(10**24):024}"  # stands for that part, where a message's parts are joined
_REASONING = ("reasoning_content", "thinking", "reasoning")  # clients use any; templates read the first two


def read_messages(
    messages: Any, on_text: Callable[[str], str] = str.__str__, has_images: bool = False
) -> list[Message]:
    """Check messages and prepare them as transformers does. Every string, at any depth, goes through `on_text`."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise _refusal('messages must be a non-empty list of {"role": ..., "content": ...}')
    plain = plain_data(list(messages), "messages", on_text)
    return [_checked(message, f"messages[{index}]", has_images) for index, message in enumerate(plain)]


def plain_data(value: Any, field: str, on_text: Callable[[str], str] = str.__str__) -> Any:
    """Copy a value as JSON's types only, so that a template can reach no object's methods."""
    count = itertools.count(1)

    def copy(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH or next(count) > MAX_VALUES:
            raise ParameterError(f"{field} may hold {MAX_VALUES} values, nested at most {MAX_DEPTH} deep", field=field)
        if isinstance(value, str):
            return on_text(str.__str__(value))
        if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1 << 12):
            return value
        if isinstance(value, Mapping):
            return {on_text(str(key)): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return copy({each.name: getattr(value, each.name) for each in dataclasses.fields(value)}, depth + 1)
        if hasattr(value, "model_dump"):  # a pydantic model
            return copy(value.model_dump(), depth + 1)
        if getattr(value, "shape", None) == ():  # a NumPy scalar
            return copy(value.item(), depth + 1)
        return f"<{type(value).__name__}>"

    return copy(value, 0)


def has_parts(messages: list[Message]) -> bool:
    return any(isinstance(message.get("content"), list) for message in messages)


def text_of(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    return "\n".join(IMAGE_IN_TEXT if part == IMAGE else part["text"] for part in content)


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _checked(message: Any, name: str, has_images: bool) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _refusal(f"{name}.role must be a string")
    message = {key: value for key, value in message.items() if value is not None}
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    if reasoning is not None:
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    content = message.get("content")
    are_parts = isinstance(content, list) and all(_is_text_part(x) or (has_images and x == IMAGE) for x in content)
    if not (isinstance(content, str) or are_parts) and not (
        content is None and (message.get("tool_calls") or reasoning)
    ):
        raise _refusal(f"{name}.content must be a string or a list of text parts")
    return message


def _refusal(message: str) -> ParameterError:
    return ParameterError(message, field="messages")

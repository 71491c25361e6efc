"""Take the images out of a conversation, leaving a part that says only where each one stood."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qsample.bundle.vision import Vision
from qsample.errors import ParameterError

if TYPE_CHECKING:
    from qsample.images.picture import Picture

TEXT_ONLY = "this model reads only text. One with a vision tower takes images, unless it was exported without it."
_KEYS = ("image", "image_url", "url", "path")  # where transformers' and OpenAI's parts keep the image


def without_images(messages: Any, vision: Vision | None) -> tuple[Any, list["Picture"]]:
    """The messages with bare parts of the type `image`, and the images in order. Other faults are for later checks."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        return messages, []
    found: dict[str, Any] = {}  # by the part's name

    def bare(part: Any, name: str, role: Any) -> Any:
        if not (isinstance(part, Mapping) and part.get("type") in ("image", "image_url")):
            return part
        if vision is None:
            raise ParameterError(f"{name} is an image, and {TEXT_ONLY}", field="messages", code="unsupported_value")
        if role != "user":
            raise ParameterError(f"{name} is an image, which only a user's message may have", field="messages")
        given = next((part[key] for key in _KEYS if part.get(key) is not None), None)
        found[name] = given.get("url") if isinstance(given, Mapping) else given
        return {"type": "image"}

    def with_bare_parts(message: Any, index: int) -> Any:
        if not (isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple)):
            return message
        parts = [bare(part, f"messages[{index}].content[{at}]", message.get("role")) for at, part in enumerate(content)]
        return {**message, "content": parts}

    messages = [with_bare_parts(message, index) for index, message in enumerate(messages)]
    if not found:
        return messages, []
    from qsample.images.picture import MAX_IMAGES, read_picture

    if len(found) > MAX_IMAGES:
        raise ParameterError(
            f"messages may hold {MAX_IMAGES} images, got {len(found)}", field="messages", code="context_length_exceeded"
        )
    return messages, [read_picture(given, f"the image in {name}") for name, given in found.items()]

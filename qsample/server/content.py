"""The content of a message or of a tool's result, which is a string or a list of parts."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from qsample.server.validation import Shape, by_type


class TextPart(Shape):
    model_config = ConfigDict(extra="ignore")  # the rest annotates the text, or is a hint for a cache

    text: str


class RefusalPart(TextPart):
    text: str = Field(alias="refusal")


_KINDS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text"), TextPart) | {"refusal": RefusalPart}
_NO_TEXT = {"type": "text", "text": ""}
_PARTS = TypeAdapter(list[Annotated[TextPart, by_type(_KINDS)]])


def _joined(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in _PARTS.validate_python(content))
    if not isinstance(content, str):
        raise ValueError("must be a string or a list of text parts")
    return content


def _data_url(part: object) -> str | None:
    """The image in a part, if it is one that the server takes. Any other is refused by its type."""
    if not (isinstance(part, dict) and part.get("type") in ("image_url", "input_image")):
        return None
    url = given.get("url") if isinstance(given := part.get("image_url"), dict) else given
    return url if isinstance(url, str) and url[:5].lower() == "data:" else None


def _with_images(content: list[Any]) -> list[dict[str, str]]:
    """The parts as `Chat` takes them."""
    urls = list(map(_data_url, content))
    texts = _PARTS.validate_python([_NO_TEXT if url else part for url, part in zip(urls, content, strict=True)])
    pairs = zip(urls, texts, strict=True)
    return [{"type": "image", "image": url} if url else {"type": "text", "text": part.text} for url, part in pairs]


Text = Annotated[str, BeforeValidator(_joined)]


class Spoken(Shape):
    """The base of a message. The model and its tools may have said nothing, but anyone else must give content."""

    role: str
    content: str | list[dict[str, str]]  # a list only if it has an image

    @field_validator("content", mode="plain")
    @classmethod
    def _read_content(cls, content: object, info: ValidationInfo) -> object:
        if info.data.get("role") == "user" and isinstance(content, list) and any(map(_data_url, content)):
            return _with_images(content)
        return _joined(content)

    @model_validator(mode="before")
    @classmethod
    def _may_lack_content(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("role") in ("assistant", "tool") and data.get("content") in (None, []):
            return data | {"content": ""}
        return data

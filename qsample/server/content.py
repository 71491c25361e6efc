"""The content of a message or of a tool's result, which is a string or a list of text parts."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from qsample.server.validation import Shape, by_type


class TextPart(Shape):
    model_config = ConfigDict(extra="ignore")  # the rest annotates the text, or is a hint for a cache

    text: str


class RefusalPart(TextPart):
    text: str = Field(alias="refusal")


_KINDS = dict.fromkeys(("text", "input_text", "output_text", "reasoning_text"), TextPart) | {"refusal": RefusalPart}
_PARTS = TypeAdapter(list[Annotated[TextPart, by_type(_KINDS)]])


def _joined(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in _PARTS.validate_python(content))
    if not isinstance(content, str):
        raise ValueError("must be a string or a list of text parts")
    return content


Text = Annotated[str, BeforeValidator(_joined)]


class Spoken(Shape):
    """The base of a message. The model and its tools may have said nothing, but anyone else must give content."""

    content: Text

    @model_validator(mode="before")
    @classmethod
    def _may_lack_content(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("role") in ("assistant", "tool") and data.get("content") in (None, []):
            return data | {"content": ""}
        return data

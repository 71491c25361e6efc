"""How pydantic checks a request, and how its findings become OpenAI's errors."""

from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from qsample.server.errors import ApiError

_UNKNOWN_KEY, _NOT_AN_OBJECT = "extra_forbidden", "model_type"  # among pydantic's types of error


class Shape(BaseModel):
    """The base of every JSON object in a request. Validation is strict: no value is converted to another type."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _refusal(error) from None

    @classmethod
    def is_given(cls, name: str, value: object) -> bool:
        """Whether a field counts as set. Clients leave nulls and empty lists in a message that they send back."""
        return value not in (None, [])

    @model_validator(mode="before")
    @classmethod
    def _keep_given(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if cls.is_given(name, value)}


def expecting(description: str) -> WrapValidator:
    """Make a validator that gives one error for a field of several forms, not one for each form that it missed."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            if any(finding["type"] in (_UNKNOWN_KEY, _NOT_AN_OBJECT) for finding in error.errors()):
                raise
            raise ValueError(f"must be {description}") from None

    return WrapValidator(validate)


def _refusal(error: ValidationError) -> ApiError:
    # Report an unknown key first, since it often explains the rest: a message with `audio` has no content.
    finding = min(error.errors(), key=lambda each: each["type"] != _UNKNOWN_KEY)
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in finding["loc"])
    param = "".join(steps).removeprefix(".")
    if finding["type"] == _UNKNOWN_KEY:
        return ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    if finding["type"] == "missing":
        return ApiError(400, f"{param} must be given", param)
    if finding["type"] == "value_error":
        return ApiError(400, f"{param} {finding['ctx']['error']}", param)
    reason = "Input should be an object" if finding["type"] == _NOT_AN_OBJECT else finding["msg"]
    return ApiError(400, f"{param}: {reason}, got {finding['input']!r:.60}", param)

"""How pydantic checks a request, and how its findings become OpenAI's errors."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from qsample.server.errors import ApiError
from qsample.server.unsupported import TYPES, Reason, Refused

_UNKNOWN_KEY, _NOT_AN_OBJECT = "extra_forbidden", "model_type"  # among pydantic's types of error


class KeyFaultError(ValueError):
    """What is wrong with one key of the object that is being validated."""

    def __init__(self, key: str, complaint: str, code: str | None = None) -> None:
        super().__init__(complaint)
        self.key, self.code = key, code


def unsupported_value(key: str, value: str, reason: Reason) -> KeyFaultError:
    return KeyFaultError(key, reason.refusing(repr(value)), "unsupported_value")


class Shape(BaseModel):
    """The base of every JSON object in a request. Validation is strict: no value is converted to another type."""

    model_config = ConfigDict(strict=True, extra="forbid")
    # Besides its own fields, a shape knows those that have no effect and those that it refuses for a reason.
    ignored: ClassVar[frozenset[str]] = frozenset()
    refused: ClassVar[Mapping[str, Refused]] = {}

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
        given = {name: value for name, value in data.items() if cls.is_given(name, value)}
        for name in [name for name in given if name in cls.ignored or name in cls.refused]:
            if name not in cls.model_fields:
                value, refused = given.pop(name), cls.refused.get(name)
                if refused is not None and value not in refused.neutral:
                    raise KeyFaultError(name, refused.reason.refusing("").lstrip(), "unsupported_parameter")
        return given


def by_type(shapes: Mapping[str, type[Shape]], default: str = "", may_nest: bool = False) -> BeforeValidator:
    """Make a validator that reads an object as the shape that its `type` names.

    With `may_nest` the fields may be under a key that repeats the type, as they are in a chat's tools.
    """
    nested = {kind: TypeAdapter(dict[str, shape]) for kind, shape in shapes.items() if may_nest}  # type: ignore[valid-type]

    def read(value: object) -> Shape:
        if not isinstance(value, dict):
            raise ValueError(f"must be an object, got {value!r:.60}")
        kind = default if value.get("type") is None else str(value["type"])
        if kind in TYPES:
            raise unsupported_value("type", kind, TYPES[kind])
        if kind not in shapes:
            raise KeyFaultError("type", f"must be one of {', '.join(shapes)}, got {value.get('type')!r:.60}")
        if may_nest and value.get(kind) is not None:
            return nested[kind].validate_python({kind: value[kind]})[kind]
        return shapes[kind].model_validate(value)

    return BeforeValidator(read)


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
    # Report an unknown key first, since it often explains the rest: a misspelt field is also a missing one.
    finding = min(error.errors(), key=lambda each: each["type"] != _UNKNOWN_KEY)
    cause = finding.get("ctx", {}).get("error")
    place, code = (
        ((*finding["loc"], cause.key), cause.code) if isinstance(cause, KeyFaultError) else (finding["loc"], None)
    )
    steps = (f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in place)
    param = "".join(steps).removeprefix(".")
    if finding["type"] == _UNKNOWN_KEY:
        return ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    if finding["type"] == "missing":
        return ApiError(400, f"{param} must be given", param)
    if finding["type"] == "value_error":
        return ApiError(400, f"{param} {cause}", param, code)
    reason = "Input should be an object" if finding["type"] == _NOT_AN_OBJECT else finding["msg"]
    return ApiError(400, f"{param}: {reason}, got {finding['input']!r:.60}", param)

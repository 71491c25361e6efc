"""Render a checkpoint's chat template. A template is someone else's code, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qsample.errors import ParameterError, QsampleError, first_line

Messages = Sequence[Mapping[str, Any]]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise ParameterError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML


def check_messages(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ParameterError('messages must be a non-empty list of {"role": ..., "content": ...}')
    for index, message in enumerate(messages):
        for key in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise ParameterError(f"messages[{index}].{key} must be a string")
    return [dict(message) for message in messages]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(source, {**special_tokens, **names})
        except jinja2.TemplateSyntaxError as error:
            raise QsampleError(f"the chat template is not valid, at line {error.lineno}: {error.message}") from error

    def render(self, messages: Messages) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except QsampleError:
            raise
        except Exception as error:
            raise QsampleError(f"the chat template failed: {first_line(error)}") from error

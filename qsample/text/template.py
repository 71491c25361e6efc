"""Render a checkpoint's chat template. It is someone else's code, so it runs in Jinja's sandbox, in another process."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from qsample.errors import ParameterError, QsampleError, first_line
from qsample.text import confined


def render(source: str, variables: dict[str, Any], limit: int) -> str:
    """Render a template with `variables`, which are plain data. The result is cut just past `limit` characters."""
    try:
        return str(confined.call(_render, source, variables, limit))
    except confined.Exceeded:
        raise QsampleError(f"the chat template needs more than {confined.LIMITS}", field="messages") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """A namespace that refuses private names. Jinja's lets a template set `__class__` and deceive the sandbox."""

    def __init__(self, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _dict(*pairs: Any, **named: Any) -> dict[Any, Any]:
    """Replaces the class `dict` in templates, since its unbound methods could change any dict."""
    return dict(*pairs, **named)


_dict.fromkeys = lambda *arguments: dict.fromkeys(*arguments)  # type: ignore[attr-defined]


def _refuse(message: str) -> NoReturn:
    raise ParameterError(f"the chat template refuses these messages: {message}", field="messages")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
) -> str:
    """Replaces Jinja's `tojson` filter, which escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"dict": _dict, "namespace": _Namespace, "raise_exception": _refuse}
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox.from_string(source)


def _render(source: str, variables: dict[str, Any], limit: int) -> str:
    given = {"add_generation_prompt": True, "tools": None, "documents": None} | variables
    try:
        return _compiled(source).render(given)[: limit + 1]
    except (QsampleError, MemoryError):
        raise
    except jinja2.TemplateSyntaxError as error:
        raise QsampleError(
            f"the chat template is not valid, at line {error.lineno}: {error.message}", field="messages"
        ) from None
    except Exception as error:
        raise QsampleError(f"the chat template failed: {first_line(error)}", field="messages") from None

"""Render a checkpoint's chat template. It is someone else's code, so it runs in Jinja's sandbox, in another process."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from qsample.errors import ParameterError, QsampleError, first_line
from qsample.text import confined
from qsample.textfile import read_text

DATE_MARK = "\ue000"
_BATCH_SECONDS = 5


class Outcome(NamedTuple):
    text: str
    error: str = ""  # why there is no text
    is_refusal: bool = False  # whether the template raised that error on purpose


class Constants(NamedTuple):
    """What a template's source might compare a message with."""

    tested: list[str]  # the strings that are not merely written out or used as keys
    at_ends: list[str]  # those of them that are given to `startswith` or `endswith`
    largest_number: int


def render(source: str, variables: dict[str, Any], limit: int) -> str:
    """Render a template with `variables`, which are plain data. The result is cut just past `limit` characters."""
    return str(_call(_render, source, variables, limit))


def render_each(source: str, cases: list[dict[str, Any]], now: datetime | None, limit: int) -> list[Outcome]:
    """Render many sets of variables as at the time `now`. With no time, a date is its format between two DATE_MARK."""
    outcomes = _call(_render_each, source, cases, now and now.isoformat(), limit, seconds=_BATCH_SECONDS)
    return [Outcome(*each) for each in outcomes]


def constants(source: str) -> Constants:
    return Constants(*_call(_constants, source))


def _call(function: Any, *arguments: Any, seconds: float = confined.SECONDS) -> Any:
    try:
        return confined.call(function, *arguments, seconds=seconds)
    except confined.Exceeded as limits:
        raise QsampleError(f"the chat template needs more than {limits}", field="messages") from None


def read(path: str | os.PathLike[str]) -> str:
    """Read a template of the user's: Jinja, or JSON with the key `chat_template`, as in a tokenizer_config.json."""
    if not isinstance(path, str | os.PathLike):
        raise ParameterError(f"chat_template must be the path of a file, got {path!r:.60}", field="chat_template")
    source = read_text(Path(path))
    try:
        if Path(path).suffix.lower() == ".json":
            given = msgspec.json.decode(source, type=_Configuration).chat_template
            source = (
                given if isinstance(given, str) else "".join(each.template for each in given if each.name == "default")
            )
        if not source.strip():
            raise ValueError("the chat template is empty")
        confined.call(_check, source)
    except confined.Exceeded as limits:
        raise QsampleError(f"{path}: the chat template needs more than {limits}") from None
    except (ValueError, QsampleError) as error:
        raise QsampleError(f"{path}: {error}", field="chat_template") from None
    return source


class _Named(msgspec.Struct):
    name: str
    template: str


class _Configuration(msgspec.Struct):
    chat_template: str | list[_Named]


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


def _check(source: str) -> None:
    with _explained():
        _compiled(source)


def _render(source: str, variables: dict[str, Any], limit: int) -> str:
    given = {"add_generation_prompt": True, "tools": None, "documents": None} | variables
    with _explained():
        return _compiled(source).render(given)[: limit + 1]


def _render_each(source: str, cases: list[dict[str, Any]], now: str | None, limit: int) -> list[Outcome]:
    def strftime_now(form: str) -> str:
        return datetime.fromisoformat(now).strftime(form) if now else DATE_MARK + form + DATE_MARK

    def outcome(variables: dict[str, Any]) -> Outcome:
        try:
            return Outcome(_render(source, {"strftime_now": strftime_now} | variables, limit))
        except QsampleError as error:
            return Outcome("", first_line(error)[:300], isinstance(error, ParameterError))

    return list(map(outcome, cases))


def _constants(source: str) -> Constants:
    def strings(node: nodes.Node) -> Iterator[str]:
        if isinstance(node, nodes.Const) and isinstance(node.value, str) and node.value:
            yield node.value
        for child in node.iter_child_nodes(exclude=("arg",) if isinstance(node, nodes.Getitem) else None):
            yield from strings(child)

    with _explained():
        tree = _compiled(source).environment.parse(source)
    calls = [call for call in tree.find_all(nodes.Call) if getattr(call.node, "name", "") != "raise_exception"]
    users = [*calls, *tree.find_all((nodes.Compare, nodes.Filter, nodes.Test, nodes.Assign, nodes.List, nodes.Tuple))]
    at_ends = [call for call in calls if getattr(call.node, "attr", "") in ("startswith", "endswith")]
    numbers = [each.value for each in tree.find_all(nodes.Const) if isinstance(each.value, int)]
    tested, ends = (
        sorted({x for node in each for x in strings(node)}, key=lambda x: (len(x), x)) for each in (users, at_ends)
    )
    return Constants(tested, ends, max(numbers, default=0))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (QsampleError, MemoryError):
        raise
    except jinja2.TemplateSyntaxError as error:
        raise QsampleError(
            f"the chat template is not valid, at line {error.lineno}: {error.message}", field="messages"
        ) from None
    except Exception as error:
        raise QsampleError(f"the chat template failed: {first_line(error)}", field="messages") from None

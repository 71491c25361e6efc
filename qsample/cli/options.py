"""Options that several commands share."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import click

from qsample.backends import NAMES
from qsample.options import CACHE_TYPES
from qsample.params import PARAMETERS, unknown_name
from qsample.text.prompts.parameters import parameter_of

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    """One decorator that does what `decorators` would if they were stacked in this order."""
    return lambda function: reduce(lambda decorated, each: each(decorated), reversed(decorators), function)


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if text is None or isinstance(value := json.loads(text), dict):
            return None if text is None else value
    raise click.BadParameter(f'expected a JSON object, such as {{"enable_thinking": false}}, got {text!r:.60}')


def _parameter_names(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    columns = [] if text == "none" else text.split(",")
    if unknown := [column for column in columns if not parameter_of(column)]:
        raise click.BadParameter(unknown_name(unknown[0], PARAMETERS, "parameter"))
    return list(filter(None, map(parameter_of, columns)))


def read_images(paths: Sequence[str]) -> list[dict[str, Any]]:
    """Image files as parts of a message. They are read at once, so that a bad one shows before a model is loaded."""
    if not paths:
        return []
    from qsample.images.picture import read_picture

    return [{"type": "image", "image": read_picture(Path(path), path, "image")} for path in paths]


def user_message(text: str, images: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


parameters = click.option(
    "--parameters",
    metavar="NAME,...|none",
    callback=_parameter_names,
    help="The columns of --input to take as sampling parameters.  [default: all that are named for one]",
)
chat_template = click.option("--chat-template", metavar="FILE", help="A Jinja template to use in place of the model's.")
template_kwargs = click.option(
    "--chat-template-kwargs", metavar="JSON", callback=_json_object, help="Variables for the chat template."
)
images = click.option(
    "--image",
    "images",
    metavar="FILE",
    multiple=True,
    callback=lambda _context, _option, paths: read_images(paths),
    help="A PNG, JPEG or WebP file to put before the user's text, for a model that takes images. Repeatable.",
)
model = click.option(
    "--model",
    required=True,
    help="A bundle's folder or hub id; or an alias or checkpoint, exported once and cached.",
)
backend = click.option("--backend", type=click.Choice(NAMES), default="auto", show_default=True, help="What runs it.")
device = click.option("--device", help="With --backend openvino: a device that `qsample env` lists.  [default: CPU]")
column = click.option("--column", help="Of --input.  [default: prompt, messages or text]")
threads = click.option("--threads", type=int, help="CPU threads.  [default: one a core]")
speculate = click.option(
    "--speculate", metavar="lookup|mtp|MODEL", help="Draft tokens ahead, by this means. The output stays the same."
)
share_prefixes = click.option(
    "--share-prefixes", is_flag=True, help="For callers who trust each other: reuse any part of another's prompt."
)
ray = click.option(
    "--ray", metavar="ADDRESS", help="The cluster for a split model's ranks.  [default: start a local one]"
)
kv_cache = click.option(
    "--kv-cache",
    type=click.Choice(CACHE_TYPES),
    help="The type of the native back ends' cache.  [default: the bundle's]",
)
kv_cache_memory = click.option(
    "--kv-cache-memory",
    type=int,
    metavar="MIB",
    help="The most that its pages may take.  [default: by the free memory]",
)
runtime = together(backend, device, threads)
engine = together(runtime, kv_cache, kv_cache_memory, speculate, ray)

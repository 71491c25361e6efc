"""The requests in a `--input` file. A record's columns that are sampling parameters override the flags."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import click

from qsample.errors import QsampleError
from qsample.limits import MAX_CHARACTERS
from qsample.params import NAMES, SamplingParams, updated
from qsample.text.prompts import Prompt, read_prompts


class Entry(NamedTuple):
    where: str  # for error messages
    prompt: Any  # text, token ids or messages
    params: SamplingParams


@contextmanager
def at(where: str) -> Iterator[None]:
    try:
        yield
    except QsampleError as error:
        if not where:
            raise
        raise error.at(where) from error


def read_and_tell(path: str, column: str | None) -> list[Prompt]:
    found = read_prompts(path, column)
    for where, value, _ in found.prompts:
        if len(value) > MAX_CHARACTERS:  # before the model is loaded
            raise QsampleError(f"{where}: a prompt may have {MAX_CHARACTERS} characters, and this has {len(value)}")
    click.echo(found, err=True)
    return found.prompts


def read_entries(path: str, column: str | None, base: SamplingParams) -> list[Entry]:
    entries, ignored = [], set()
    for where, prompt, others in read_and_tell(path, column):
        with at(where):
            if column is None and "messages" in others:
                raise QsampleError('give exactly one of "prompt" and "messages"')
            own = {name: value for name, value in others.items() if _is_meant_as_a_parameter(name)}
            entries.append(Entry(where, prompt, updated(base, own)))
        ignored |= others.keys() - own.keys()
    if ignored:
        warnings.warn(
            f"these are not sampling parameters, and are ignored: {', '.join(sorted(ignored)):.200}", stacklevel=1
        )
    return entries


@cache
def _is_meant_as_a_parameter(name: str) -> bool:
    """A misspelt one must be refused, and not ignored."""
    return name in NAMES or (len(name) > 2 and bool(get_close_matches(name.lower(), NAMES, cutoff=0.8)))

"""The requests in a `--input` file: a prompt a line, or JSON Lines with parameters for each."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from qsample.errors import ParameterError, QsampleError
from qsample.params import SamplingParams, updated
from qsample.textfile import read_text


class Entry(NamedTuple):
    where: str  # for error messages
    prompt: Any  # text or token ids; None if there are messages
    messages: Any
    params: SamplingParams


@contextmanager
def at(where: str) -> Iterator[None]:
    try:
        yield
    except QsampleError as error:
        raise QsampleError(f"{where}: {error}" if where else str(error)) from error


def read_entries(path: str, base: SamplingParams) -> list[Entry]:
    lines = [(f"{path}, line {n}", line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise QsampleError(f"{path} holds no prompts")
    suffix = Path(path).suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json") and not _looks_like_request(lines[0][1]):
        return [Entry(where, line, None, base) for where, line in lines]
    entries = []
    for where, line in lines:
        with at(where):
            entries.append(_parse(where, line, base))
    return entries


def _looks_like_request(line: str) -> bool:
    return line.lstrip().startswith("{") and ('"prompt"' in line or '"messages"' in line)


def _parse(where: str, line: str, base: SamplingParams) -> Entry:
    try:
        fields = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise QsampleError(
            f"not valid JSON at column {error.colno} ({error.msg}); expected one object a line"
        ) from None
    except (ValueError, RecursionError) as error:
        raise QsampleError(str(error)) from None
    if not isinstance(fields, dict):
        raise QsampleError('expected one object a line, such as {"prompt": "Hello", "seed": 1}')
    prompt, messages = fields.pop("prompt", None), fields.pop("messages", None)
    if (prompt is None) == (messages is None):
        raise QsampleError('give exactly one of "prompt" and "messages"')
    if prompt is not None and not isinstance(prompt, str | list):
        raise QsampleError(f"prompt must be text or a list of token ids, got {prompt!r:.60}")
    return Entry(where, prompt, messages, updated(base, fields))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ParameterError(f"{next(name for name in names if names.count(name) > 1)!r} is given twice")
    return fields

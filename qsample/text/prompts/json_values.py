"""Prompts in JSON: one value after another, on a line each or not, or one array of them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from qsample.errors import QsampleError, first_line
from qsample.text.prompts.records import COLUMNS, Prompt, PromptFile, find_column, need_column

_VALUE = re.compile(r"\S")
_OBJECT, _ARRAY = re.compile(r'\s*(\[\s*)?\{\s*"'), re.compile(r'\s*\[\s*["\[]')


def is_json(text: str, column: str | None, is_named_text: bool) -> bool:
    """Whether a file without a JSON suffix holds JSON. In a .txt file, objects that have no prompt count as text."""
    if not (_OBJECT.match(text) or _ARRAY.match(text)):
        return False
    try:
        first = _DECODER.raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError):  # broken JSON must be reported, and not be read as text
        return not is_named_text or any(f'"{name}"' in text.lstrip().partition("\n")[0] for name in COLUMNS)
    return not (is_named_text and isinstance(first, dict)) or find_column(first, column, "line 1") is not None


def read(path: str, text: str, column: str | None) -> PromptFile:
    items = list(_values(path, text))
    if len(items) == 1 and isinstance(whole := items[0][1], list) and not any(map(_is_part_of_a_prompt, whole)):
        items = [(f"{path}, item {number}", item) for number, item in enumerate(whole, 1)]
    prompts = []
    keys: dict[str, None] = {}
    for where, item in items:
        if isinstance(item, dict):
            others = {key: value for key, value in item.items() if value is not None}
            key = list(others)[need_column(list(others), column, where)]
            keys[key] = None
            prompts.append(Prompt(where, others.pop(key), others))
        else:
            prompts.append(Prompt(where, item))
    return PromptFile(prompts, f"the key {' or '.join(map(repr, keys))} of {path}" if keys else path)


def _values(path: str, text: str) -> Iterator[tuple[str, Any]]:
    at, line = 0, 1
    while found := _VALUE.search(text, at):
        start = found.start()
        line += text.count("\n", at, start)
        try:
            item, at = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise QsampleError(
                f"{path}, line {error.lineno}: not valid JSON at column {error.colno} ({error.msg})"
            ) from None
        except (ValueError, RecursionError) as error:
            raise QsampleError(f"{path}, line {line}: {first_line(error)}") from None
        yield f"{path}, line {line}", item
        line += text.count("\n", start, at)


def _is_part_of_a_prompt(item: Any) -> bool:
    return isinstance(item, int) or (isinstance(item, dict) and {"role", "content"} <= item.keys())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r:.60} is given twice")
        fields[name] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)

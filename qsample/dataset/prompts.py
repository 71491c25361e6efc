"""The prompts of `--input`: text, JSON Lines, a JSON array, CSV or Parquet."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from qsample.errors import QsampleError, first_line
from qsample.textfile import read_text

COLUMNS = ("prompt", "messages", "text")  # the first that a file has
HEADER_WITHIN = 20  # lines: a spreadsheet may have a title above its header
NO_DELIMITER = "\x1f"
Found = Iterator[tuple[str, Any]]  # where in the file, and the value


class Prompt(NamedTuple):
    where: str
    value: Any  # text, token ids or messages


def read_prompts(path: str, column: str | None) -> list[Prompt]:
    prompts = []
    for place, value in _read(path, (column,) if column else COLUMNS):
        if not isinstance(value, str | list) or not value:
            raise QsampleError(f"{path}, {place}: a prompt must be text, token ids or messages, got {value!r:.60}")
        prompts.append(Prompt(f"{path}, {place}", value))
    if not prompts:
        raise QsampleError(f"{path} holds no prompts")
    return prompts


def _read(path: str, names: Sequence[str]) -> Found:
    suffix = Path(path).suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _parquet(path, names)
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _table(path, text, names)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text):
        return _json(path, text, names)
    if names != COLUMNS:
        raise QsampleError(f"--column needs a .csv, .tsv, .jsonl, .json or .parquet file, and {path} is plain text")
    return ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _find(header: Iterable[str], names: Sequence[str], where: str) -> int | None:
    plain = [cell.strip().casefold() for cell in header]
    for name in (name.strip().casefold() for name in names):
        if plain.count(name) > 1:
            raise QsampleError(f"{where}: two columns are named {name!r}")
        if name in plain:
            return plain.index(name)
    return None


def _no_column(where: str, names: Sequence[str], header: Iterable[str]) -> QsampleError:
    wanted, has = " or ".join(map(repr, names)), ", ".join(header)
    return QsampleError(f"{where}: no column {wanted} among: {has:.200}. Name the prompts' column with --column.")


def _parquet(path: str, names: Sequence[str]) -> Found:
    try:
        file = pq.ParquetFile(Path(path).expanduser())
        header = file.schema_arrow.names
        if (index := _find(header, names, path)) is None:
            raise _no_column(path, names, header)
        values = file.read([header[index]])[0].to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise QsampleError(f"cannot read {path}: {first_line(error)}") from error
    return ((f"row {number}", value) for number, value in enumerate(values, 1))


def _json(path: str, text: str, names: Sequence[str]) -> Found:
    for place, item in _json_items(path, text):
        if isinstance(item, dict):
            if (index := _find(item, names, f"{path}, {place}")) is None:
                raise _no_column(f"{path}, {place}", names, item)
            item = list(item.values())[index]
        yield place, item


def _json_items(path: str, text: str) -> Found:
    """One value after another, on a line each or not. A file that is one array of prompts gives its items."""
    decoder, space, items, at, line = json.JSONDecoder(), re.compile(r"\s*"), [], 0, 1
    while (start := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            item, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise QsampleError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise QsampleError(f"{path}, line {line}: {first_line(error)}") from None
        items.append((f"line {line}", item))
        line += text.count("\n", start, at)
    if len(items) == 1 and isinstance(whole := items[0][1], list) and not any(map(_is_part_of_a_prompt, whole)):
        return ((f"item {number}", item) for number, item in enumerate(whole, 1))
    return iter(items)


def _is_part_of_a_prompt(item: Any) -> bool:
    return isinstance(item, int) or (isinstance(item, dict) and {"role", "content"} <= item.keys())


def _table(path: str, text: str, names: Sequence[str]) -> Found:
    lines = text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]
    headers = [
        (number, delimiter, cells)
        for number, line in enumerate(lines)
        for delimiter in (NO_DELIMITER, ",", ";", "\t", "|")
        if _find(
            cells := next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), []), names, path
        )
        is not None
    ]
    if not headers:
        raise _no_column(path, names, [next((line for line in lines if line.strip()), "nothing")])
    skipped, delimiter, header = headers[0]
    index = _find(header, names, path) or 0
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    spaced = f"{delimiter} " in lines[skipped]  # then a space after a delimiter is layout, and not part of a prompt
    body = "".join(text.split("\n", skipped + 1)[skipped + 1 :])
    rows, place = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=spaced), skipped + 2
    try:
        for cells in rows:
            if "".join(cells[len(header) :]).strip():
                raise csv.Error(
                    f"{len(cells)} fields under a header of {len(header)}; quote text that holds {delimiter!r}"
                )
            if "".join(cells).strip() and cells != header:  # joined files repeat their header
                yield f"line {place}", cells[index] if index < len(cells) else ""
            place = skipped + 2 + rows.line_num
    except csv.Error as error:
        raise QsampleError(f"{path}, line {place}: {error}") from None

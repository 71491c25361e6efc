"""Prompts in a CSV or TSV file. The delimiter and the header are found by the table's shape, and only then read."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, pairwise
from types import NoneType
from typing import Any, NamedTuple

from qsample.errors import QsampleError
from qsample.params import PARAMETERS
from qsample.text.prompts.parameters import parameter_of
from qsample.text.prompts.records import NO_COLUMN, Prompt, PromptFile, each_line, find_column, need_column
from qsample.text.prompts.rows import NO_DELIMITER, TAB, BadRow, Row, split

DELIMITERS = (",", ";", TAB, "|")
SAMPLE, SAMPLE_CHARACTERS = 100, 1 << 20  # the most rows and characters that a table's shape is judged by
MAX_TITLE = 3  # lines above the header of a single column
_DECLARED = re.compile(r"\s*sep=(.)[,;\t]*\n")  # the line by which Excel declares a delimiter
_TOTALS = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


class Shape(NamedTuple):
    delimiter: str
    header: Row


def read(path: str, text: str, column: str | None) -> PromptFile:
    declared = _DECLARED.match(text)
    if declared:
        text = "\n" * declared[0].count("\n") + text[declared.end() :]
    table, single = _table(text, declared[1] if declared else DELIMITERS), _single_column(text)
    single = [shape for shape in single if table is None or shape.header.line < table.header.line]  # never a data row
    named = [shape for shape in (table, *single) if shape and find_column(shape.header.cells, column, path) is not None]
    if len(named) > 1:
        first, second = sorted(shape.header.line for shape in named[:2])
        raise QsampleError(f"{path}: either line {first} or line {second} could be the header. Remove any title.")
    if named:
        try:
            return _prompts(path, text, named[0], column)
        except BadRow as error:
            raise QsampleError("{}, line {}: {}".format(path, *error.args)) from None
    if table:
        need_column(table.header.cells, column, f"{path}, line {table.header.line}")
    return _without_header(path, text, column)


def _sample(text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    text = text[:SAMPLE_CHARACTERS]
    with suppress(BadRow):
        rows.extend(islice(split(text.lstrip("\n"), delimiter, spaced=True), SAMPLE))
    skipped = len(text) - len(text.lstrip("\n"))
    return [row._replace(line=row.line + skipped) for row in rows]


def _table(text: str, delimiters: Iterable[str]) -> Shape | None:
    """The shape of a table of several columns. Its delimiter is the one that fits most rows to their header."""
    found = []
    for delimiter in delimiters:
        rows = _sample(text, delimiter)
        if header := _header(rows):
            body = [row for row in rows if row.line > header.line and row.filled]
            fitting = sum(len(row.cells) > 1 and row.filled[-1] < len(header.cells) for row in body)
            above = sum(bool(row.filled) for row in rows if row.line < header.line)
            if above == 0 or fitting >= len(body) / 2:
                found.append(((fitting / max(1, len(body)), -header.line, len(header.cells)), Shape(delimiter, header)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _header(rows: list[Row]) -> Row | None:
    """The first row of the table. Above it are titles, which fill one cell, and narrower rows before an empty one."""
    wide = [row for row in rows if len(row.filled) > 1 or (row.filled == [1] and len(row.cells) == 2)]
    for gap, after in pairwise(rows):
        above = [row for row in wide if row.line < gap.line]
        is_preamble = all(len(row.filled) < len(after.filled) for row in above)
        if above and not gap.filled and is_preamble and max(len(row.filled) for row in wide) == len(after.filled):
            return after
    return wide[0] if wide else None


def _single_column(text: str) -> list[Shape]:
    """The shapes that a table of one column could have: its header is first, or follows a title and an empty line."""
    rows = _sample(text, NO_DELIMITER)
    filled = [row for row in rows if "".join(row.cells).strip(" ,;\t")]
    after_gap = [row for before, row in pairwise(filled[: MAX_TITLE + 1]) if row.line > before.line + 1]
    shapes = []
    for header in filled[:1] + after_gap[:1]:
        delimiter = next((each for each in DELIMITERS if each in header.cells[0]), NO_DELIMITER)
        again = next((row for row in _sample(text, delimiter) if row.line == header.line), header)
        shapes += [Shape(delimiter, again)] * (len(again.filled) == 1)
    return shapes


def _prompts(path: str, text: str, shape: Shape, column: str | None) -> PromptFile:
    delimiter, (header_line, header) = shape
    index = need_column(header, column, path)
    names = [name.strip() for name in header]
    if twice := [name for name in names if parameter_of(name) and names.count(name) > 1]:
        raise BadRow(header_line, f"two columns are named {twice[0]!r}")
    lines = text.split("\n", header_line)
    titles, (header_text, *body) = lines[: header_line - 1], lines[header_line - 1 :]
    for line, title in enumerate(titles, 1):
        if title.lstrip().startswith("```"):
            raise BadRow(line, "a code fence. Remove it, the one that closes it, and any text around them.")
    is_tsv = delimiter == NO_DELIMITER and path.lower().endswith(".tsv")
    rows = split("\n".join([header_text, *body]), delimiter, spaced=f"{delimiter} " in header_text, is_tsv=is_tsv)
    prompts, own_header, last = [], next(rows).cells, None
    for row in rows:
        line, cells = row.line + header_line - 1, row.cells
        if not row.filled or cells == own_header:  # joined files repeat their header
            continue
        if row.filled[-1] >= len(header):
            raise BadRow(
                line, f"{len(cells)} fields under a header of {len(header)}; quote text that holds {delimiter!r}"
            )
        if index >= len(cells) or not cells[index]:
            raise BadRow(line, "a prompt must be text, and this cell is empty")
        given = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell.strip(" \t\xa0")}
        others = {name: _as_parameter(name, cell) for name, cell in given.items()}
        others.pop(names[index], None)
        prompts.append(Prompt(f"{path}, line {line}", _as_prompt(names[index], cells[index]), others))
        last = Row(line, cells)
    if last and len(last.filled) > 1 and last.filled[0] == index and _TOTALS.fullmatch(label := last.cells[index]):
        raise BadRow(last.line, f"{label!r} could be a prompt or a row of totals. Remove it, or put a row after it.")
    return PromptFile(prompts, f"the column {names[index]!r} of {path}, under its header on line {header_line}")


def _as_prompt(column: str, cell: str) -> Any:
    return _as_json(cell, list) if column.casefold() == "messages" else cell


def _as_parameter(column: str, cell: str) -> Any:
    """A parameter's cell, parsed if it is a list, an object or a string in JSON. `parameters` reads the numbers."""
    name = parameter_of(column)
    if name is None:
        return cell
    has_parts = PARAMETERS[name].kind.is_list or name == "json_schema"
    return _as_json(cell, str, NoneType, *((list, dict) if has_parts else ()))


def _as_json(cell: str, *types: type) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(cell), types):
            return value
    return cell


def _without_header(path: str, text: str, column: str | None) -> PromptFile:
    """Read every line as a prompt, unless one of the first lines could be a header with another name."""
    lines = each_line(path, text)
    for where, line, _ in lines.prompts[: MAX_TITLE + 1]:
        is_one_word = len(line.split()) == 1 and line.strip(' ,;\t"').isidentifier()
        if column is not None or is_one_word:
            message = (
                f"{where}: no column named {column or 'prompt'}, and {line.strip()!r:.60} could be a header or a "
                "prompt. Put a header first and name it with --column, or save the file as .txt to take every line."
            )
            raise QsampleError(message, code=NO_COLUMN)
    rows = [row for row in _sample(text, NO_DELIMITER) if row.filled]
    if any(row.cells[0] != prompt.value.lstrip(" ") for row, prompt in zip(rows, lines.prompts, strict=False)):
        raise QsampleError(f"{path} has quoted cells and no header. Put a line that says prompt first.", code=NO_COLUMN)
    return lines

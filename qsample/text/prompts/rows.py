"""Split delimited text into rows of cells."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

TAB, NO_DELIMITER = "\t", "\0"  # a text file holds no NUL
_CELL = re.compile(r'"((?:[^"]|"")*+)"(?=[\t\n]|\Z)|([^\t\n]*)')


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip()]


class BadRow(Exception):
    """A row cannot be read. The exception's arguments are its line, and what is wrong."""


def split(text: str, delimiter: str, *, spaced: bool = False, is_tsv: bool = False) -> Iterator[Row]:
    """Split a table into rows. If it is `spaced`, spaces after a delimiter are not part of a cell."""
    if delimiter == TAB or is_tsv:
        yield from _with_tabs(text)
        return
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=spaced), 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadRow(line, f"{error}. Quote a cell that starts with a quote, and double the quotes in it.") from None


def _with_tabs(text: str) -> Iterator[Row]:
    """Split a TSV file. Only quotes around a whole cell count, since spreadsheets quote and other programs do not."""
    at, line, width = 0, 1, 1
    while at < len(text):
        cells, end = _cells(text, at)
        lines = text[at:end].split("\n")
        if len(lines) > 1 < width and all(each.count(TAB) + 1 == width for each in lines):
            reason = f"the quotes here and on line {line + len(lines) - 1} may be around one cell, or be part of two"
            raise BadRow(line, f"{reason} rows' text. Save the file as CSV or JSON Lines.")
        yield Row(line, cells)
        line += text.count("\n", at, end) + 1
        at, width = end + 1, max(width, len(cells))


def _cells(text: str, at: int) -> tuple[list[str], int]:
    cells = []
    while found := _CELL.match(text, at):
        cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
        if text[found.end() : found.end() + 1] != TAB:
            return cells, found.end()
        at = found.end() + 1
    return cells, at

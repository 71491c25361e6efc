"""The records that a prompt file's reader returns, and the choice of the column that holds the prompt."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from qsample.errors import QsampleError

COLUMNS = ("prompt", "messages", "text")  # the prompt is in the first of these that a file has
NO_COLUMN = "no_column"  # the code of the error for a file that has none of them


class Prompt(NamedTuple):
    where: str  # the file, and the line or row
    value: Any  # text, token ids or messages
    others: Mapping[str, Any] = {}  # the record's other columns


class Record(NamedTuple):
    """A prompt, with the sampling parameters that its other columns give."""

    where: str
    prompt: Any
    parameters: Mapping[str, Any]


class PromptFile(NamedTuple):
    prompts: list[Prompt]
    source: str  # where in the file the prompts were found, in words
    text: str | None = None  # the whole file, if it is plain text

    def __str__(self) -> str:
        return f"Read {len(self.prompts):,} prompt{'s' * (len(self.prompts) != 1)} from {self.source}."


def each_line(path: str, text: str) -> PromptFile:
    lines = [
        Prompt(f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line and not line.isspace()
    ]
    return PromptFile(lines, f"the lines of {path}", text)


def find_column(header: Iterable[str], column: str | None, where: str) -> int | None:
    plain = [cell.strip().casefold() for cell in header]
    for name in COLUMNS if column is None else [column.strip().casefold()]:
        if plain.count(name) > 1:
            raise QsampleError(f"{where}: two columns are named {name!r}")
        if name in plain:
            return plain.index(name)
    return None


def need_column(header: list[str], column: str | None, where: str) -> int:
    index = find_column(header, column, where)
    if index is None:
        wanted, has = "prompt, messages or text" if column is None else repr(column), ", ".join(map(repr, header))
        message = (
            f"{where}: no column named {wanted} among {has or 'none':.200}. Name the prompts' column with --column."
        )
        raise QsampleError(message, code=NO_COLUMN)
    return index

"""The one reader of prompt files: text, JSON, JSON Lines, CSV, TSV and Parquet (see docs/guide/prompts.md)."""

from pathlib import Path

from qsample.errors import QsampleError
from qsample.text.prompts import json_values, parquet, tables
from qsample.text.prompts.records import Prompt, PromptFile, Record, each_line
from qsample.textfile import read_text

__all__ = ["Prompt", "PromptFile", "Record", "read_prompts"]


def read_prompts(path: str, column: str | None = None) -> PromptFile:
    """Read the prompts in a file. The path "-" is standard input."""
    found = _read(path, column)
    if not found.prompts:
        raise QsampleError(f"{path} holds no prompts")
    for where, value, _ in found.prompts:
        if not isinstance(value, str | list):
            raise QsampleError(f"{where}: a prompt must be text, token ids or messages, got {value!r:.60}")
    return found


def _read(path: str, column: str | None) -> PromptFile:
    suffix = Path(path).suffix.lower()
    if suffix in (".parquet", ".pq"):
        return parquet.read(path, column)
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return tables.read(path, text, column)
    if suffix in (".json", ".jsonl", ".ndjson") or json_values.is_json(text, column, is_named_text=suffix == ".txt"):
        return json_values.read(path, text, column)
    return each_line(path, text) if column is None else tables.read(path, text, column)

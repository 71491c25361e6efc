"""Rows in order of id, as Parquet shards. The files themselves are the only record of how far a job has got.

Until they fill a shard, rows go to a journal, so that a crash loses none of them and they take no memory.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from qsample.dataset.earlier_formats import has_error_column
from qsample.dataset.folder import DATA
from qsample.errors import QsampleError, first_line
from qsample.staging import staged_file

JOURNAL = ".journal"
GROUP_ROWS = 1024
COLUMNS = {
    "id": pa.int64(),
    "seed": pa.int64(),
    "temp": pa.float64(),
    "top_p": pa.float64(),
    "text": pa.string(),
    "tokens": pa.int32(),
    "token_ids": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
}
Row = dict[str, Any]


def schema_of(format_version: int, with_prompts: bool) -> Any:
    more = {"error": pa.string()} if has_error_column(format_version) else {}
    return pa.schema(COLUMNS | more | ({"prompt_index": pa.int64()} if with_prompts else {}))


class Shards:
    def __init__(self, folder: Path, shard_tokens: int, schema: Any, on_shard: Callable[[Path], None]) -> None:
        """`on_shard` is called with every whole shard, including those that the folder already has."""
        self._folder, self._shard_tokens, self._on_shard = folder, shard_tokens, on_shard
        self._schema = schema
        self.rows = self.tokens = self.failures = 0  # totals of the shards and the journal
        for path in sorted((folder / DATA).glob("train-*.parquet")):
            self._count(path)
            on_shard(path)
        self._first, self._sealed_tokens = self.rows, self.tokens  # the next shard's first id; tokens before it
        (folder / JOURNAL).touch()
        self._journal = (folder / JOURNAL).open("r+b", buffering=0)

    def recover(self, enough: Callable[[], bool]) -> None:
        """Count the journal's rows, up to one that a crash cut short or until there are `enough`."""
        end = 0
        with (self._folder / JOURNAL).open("rb") as file, suppress(ValueError, KeyError, TypeError):
            for line in file:
                row = json.loads(line)
                if enough() or not line.endswith(b"\n") or row["id"] != self.rows or list(row) != self._schema.names:
                    break
                self._tally(row)
                end += len(line)
        self._journal.truncate(self._journal.seek(end))
        self.seal()

    def add(self, row: Row) -> None:
        line = json.dumps({name: row[name] for name in self._schema.names}, separators=(",", ":")).encode() + b"\n"
        while line:
            line = line[self._journal.write(line) :]
        self._tally(row)

    def _tally(self, row: Row) -> None:
        self.rows, self.tokens = self.rows + 1, self.tokens + row["tokens"]
        self.failures += row["finish_reason"] == "error"

    def seal(self, even_if_short: bool = False) -> None:
        """Turn the journal into a shard, if it holds enough tokens."""
        if self.rows == self._first or (not even_if_short and self.tokens - self._sealed_tokens < self._shard_tokens):
            return
        path = self._path(self._first)
        with staged_file(path) as partial, (self._folder / JOURNAL).open("rb") as file:
            lines = islice(file, self.rows - self._first)
            with pq.ParquetWriter(partial, self._schema, compression="zstd") as writer:
                while group := [json.loads(line) for line in islice(lines, GROUP_ROWS)]:
                    writer.write_table(pa.Table.from_pylist(group, self._schema))
        self._first, self._sealed_tokens = self.rows, self.tokens
        self._journal.truncate(self._journal.seek(0))
        self._on_shard(path)

    def close(self) -> None:
        self._journal.close()

    def _path(self, first: int) -> Path:
        return self._folder / DATA / f"train-{first:012d}.parquet"

    def _count(self, path: Path) -> None:
        if path != self._path(self.rows):
            raise QsampleError(
                f"{self._path(self.rows)} is missing. Restore it, or remove {path.name} and later shards."
            )
        try:
            with pq.ParquetFile(path) as file:
                rows = file.read(["tokens", "finish_reason"]).to_pylist()
        except (OSError, KeyError, pa.ArrowException) as error:
            raise QsampleError(
                f"{path} is damaged ({first_line(error)}). Restore it, or remove it and later shards."
            ) from error
        for row in rows:
            self._tally(row)

"""Prompts in a Parquet file."""

from pathlib import Path

from qsample.errors import QsampleError, first_line
from qsample.text.prompts.parameters import is_meant_as_a_parameter
from qsample.text.prompts.records import Prompt, PromptFile, need_column


def read(path: str, column: str | None) -> PromptFile:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise QsampleError(f"reading {path} needs pyarrow: install the extra `dataset`") from error
    try:
        with pq.ParquetFile(Path(path).expanduser()) as file:
            header = file.schema_arrow.names
            name = header[need_column(header, column, path)]
            rows = file.read([each for each in header if each == name or is_meant_as_a_parameter(each)]).to_pylist()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise QsampleError(f"cannot read {path}: {first_line(error)}") from error
    prompts = [Prompt(f"{path}, row {number}", row.pop(name), row) for number, row in enumerate(rows, 1)]
    return PromptFile(prompts, f"the column {name!r} of {path}")

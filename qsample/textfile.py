"""Read a text file as people really save it."""

import json
import re
import sys
from pathlib import Path

from qsample.errors import QsampleError

_END_OF_FILE = "\x1a"  # Ctrl-Z, which Windows' `copy` appends


def read_text(path: str | Path) -> str:
    """UTF-8, UTF-16 or UTF-32, without byte-order marks and with "\\n" for every line ending. "-" is standard input.

    UTF-16 and UTF-32 need a byte-order mark, unless they begin with an ASCII character.
    """
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise QsampleError(f"cannot read {path}: {error.strerror}") from error
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = _line_after(error.object[: error.start].decode(error.encoding))
        raise QsampleError(
            f"{path}, line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        line = _line_after(text[: text.index("\0")])
        raise QsampleError(f"{path}, line {line}: a NUL character. If this is a text file, save it as UTF-8.")
    text = _with_newlines(text)
    if "\ufeff" in text:
        text = re.sub(r"(?m)^\ufeff+", "", text)  # joined files have a mark at each seam
    return text.removesuffix(_END_OF_FILE)


def _with_newlines(text: str) -> str:
    return re.sub(r"\r(?<!\r\r)\r*+\n", "\n", text).replace("\r", "\n") if "\r" in text else text


def _line_after(text: str) -> int:
    """The number of the line on which whatever follows `text` stands."""
    return _with_newlines(text).count("\n") + 1

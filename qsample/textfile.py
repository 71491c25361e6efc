"""Read a text file as people really save it."""

import codecs
import re
import sys
from pathlib import Path

from qsample.errors import QsampleError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | Path) -> str:
    """UTF-8, UTF-16 or UTF-32, without byte-order marks and with "\\n" for every line ending. "-" is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise QsampleError(f"cannot read {path}: {error.strerror}") from error
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:  # UTF-16 with no mark: the zeros are the high bytes of ASCII
        encoding = "utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"
        if data.count(0) * 20 < len(data):
            encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise QsampleError(f"{path}, line {line}: not valid {encoding.upper()}. Save the file as UTF-8.") from None
    if "\0" in text:
        line = _lines(text[: text.index("\0")]).count("\n") + 1
        raise QsampleError(f"{path}, line {line}: a NUL character, so this is not a text file")
    return re.sub(r"(?m)^\ufeff+", "", _lines(text)).removesuffix("\x1a")  # joined files have a mark at each seam


def _lines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)

"""Read a text file as people really save it."""

import io
import json
import re
import sys
from pathlib import Path

from qsample.errors import QsampleError

# A NUL is from a binary file. Joining files leaves a byte-order mark at each seam, and on Windows a Ctrl-Z at the end.
_NOT_TEXT = {r"\x00": "a NUL character", r"\ufeff(?<![^\n]\ufeff)": "a second byte-order mark", r"\x1a\Z": "a Ctrl-Z"}


def read_text(path: str | Path) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with "\\n" for every line ending. "-" is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise QsampleError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        raise _refusal(path, before, f"not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
    for pattern, name in _NOT_TEXT.items():
        if found := re.search(pattern, text):
            raise _refusal(path, text[: found.start()], f"{name}. Remove it, or save the file as UTF-8.")
    return text


def _refusal(path: str | Path, text_before: str, reason: str) -> QsampleError:
    line = len(re.split(r"\r\n?|\n", text_before))
    return QsampleError(f"{path}, line {line}: {reason}")

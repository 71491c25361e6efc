"""The binary file of a tokenizer's table: strings, and arrays of little-endian 32-bit words."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

VERSION = 1
MAGIC = b"qsamtext"
LONGEST_TOKEN = 512  # bytes. The C library searches a text for no longer token, which bounds its work

Json = dict[str, Any]
Array = tuple[int, int]  # the offset of the first row in the file, and the number of rows


class NotCovered(Exception):
    """The tables cannot do what the tokenizer or the template does. The message says what that is."""


class Packer:
    def __init__(self) -> None:
        self.data = bytearray(MAGIC + struct.pack("<I", VERSION))
        self._offsets: dict[bytes, int] = {}

    def string(self, string: bytes) -> tuple[int, int]:
        """Store a string, unless it is there already, and return its offset and length."""
        offset = self._offsets.setdefault(string, len(self.data))
        if offset == len(self.data):
            self.data += string
        return offset, len(string)

    def array(self, rows: Sequence[Any] | np.ndarray, dtype: str = "<u4") -> Array:
        self.data += bytes(-len(self.data) % 8)
        offset = len(self.data)
        self.data += np.asarray(rows, dtype).tobytes()
        return offset, len(rows)

    def lexicon(self, entries: Iterable[tuple[str, int, int]]) -> Array:
        """Store tokens, each as its text, id and flags, in the order of their bytes."""
        ordered = sorted((text.encode(), token, flags) for text, token, flags in entries)
        return self.array([(*self.string(text), token, flags) for text, token, flags in ordered])

    def searched_lexicon(self, entries: Sequence[tuple[str, int, int]]) -> Array:
        """Store a lexicon whose tokens are sought at every position of a text."""
        if not all(0 < len(text.encode()) <= LONGEST_TOKEN for text, _, _ in entries):
            raise NotCovered(f"a token is empty, or has over {LONGEST_TOKEN} bytes")
        if len({text for text, _, _ in entries}) < len(entries):
            raise NotCovered("two tokens have the same text")
        return self.lexicon(entries)


def rows_of(data: bytes, array: Array, width: int, dtype: str = "<u4") -> np.ndarray:
    offset, count = array
    return np.frombuffer(data, dtype, count * width, offset).reshape(count, width)

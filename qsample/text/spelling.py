"""The bytes that each token adds to a text, for grammars and log-probabilities. They need not be whole characters."""

from collections.abc import Collection, Iterable
from functools import cached_property

from qsample.text.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
AT_ONCE = 2048  # tokens to decode in one call; the engine's thread can run between calls
# Byte-level BPE names a printable byte by its own character, and the others by the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}


class Spelling:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: Collection[int]) -> None:
        self.tokenizer, self._eos = tokenizer, eos
        self.shown: list[bytes] = []  # each token's bytes, by id; empty for a special token
        lead_in = len(tokenizer.decode(tokenizer.lead_in))
        for start in range(0, vocab_size, AT_ONCE):
            ids = range(start, min(start + AT_ONCE, vocab_size))
            texts = tokenizer.decode_each([[*tokenizer.lead_in, token] for token in ids])
            self.shown += [self._bytes(token, text[lead_in:]) for token, text in zip(ids, texts, strict=True)]

    def data(self, token: int) -> bytes:
        """Return a token's bytes, or its name if it is a special token."""
        return self.tokenizer.name(token).encode() if token in self.tokenizer.special_ids else self.shown[token]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.shown[token] for token in ids).decode(errors="replace")

    def tokens_of(self, text: str) -> list[int]:
        """Return tokens that spell exactly `text` in the middle of an output, preferring the tokenizer's choice."""
        data = text.encode()
        for before in ("", "\n"):  # the newline absorbs the space that some tokenizers start a text with
            ids = [token for token in self.tokenizer.literal.encode(before + text) if token < len(self.shown)]
            for start in range(min(len(ids), 4 * len(before)) + 1):
                pieces = [self.shown[token] if token not in self._eos else b"" for token in ids[start:]]
                if all(pieces) and b"".join(pieces) == data:
                    return ids[start:]
        return self._longest_first(data)

    @cached_property
    def continuations(self) -> list[int]:
        """The tokens that are one later byte of a character."""
        return [self._ids[data] for byte in range(0x80, 0xC0) if (data := bytes([byte])) in self._ids]

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.shown) if data and token not in self._eos}

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.shown))

    def _longest_first(self, data: bytes) -> list[int]:
        """Tokenize greedily, longest token first, until no token matches the rest of `data`."""
        ids, at = [], 0
        while piece := next(
            filter(self._ids.__contains__, (data[at : at + n] for n in range(self._longest, 0, -1))), b""
        ):
            ids.append(self._ids[piece])
            at += len(piece)
        return ids

    def _bytes(self, token: int, text: str) -> bytes:
        if INCOMPLETE in text:
            name = self.tokenizer.name(token)
            if self.tokenizer.is_byte(token):
                return bytes.fromhex(name[3:5])
            if all(character in BYTE_OF_CHARACTER for character in name):
                return bytes(BYTE_OF_CHARACTER[character] for character in name)
        return text.encode()

"""The bytes that each token adds to a text, for grammars and log-probabilities. They need not be whole characters."""

from collections.abc import Iterable

from qsample.text.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"
AT_ONCE = 2048  # tokens to decode in one call; the engine's thread can run between calls
# Byte-level BPE names a printable byte by its own character, and the others by the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}


class Spelling:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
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

    def _bytes(self, token: int, text: str) -> bytes:
        if INCOMPLETE in text:
            name = self.tokenizer.name(token)
            if self.tokenizer.is_byte(token):
                return bytes.fromhex(name[3:5])
            if all(character in _BYTES for character in name):
                return bytes(_BYTES[character] for character in name)
        return text.encode()

"""Single tokens as bytes and as strings, for log-probabilities. A token need not be whole characters."""

from qsample.runtime.text import INCOMPLETE
from qsample.runtime.tokenizer import Tokenizer

# Byte-level BPE names a printable byte by its own character, and the others by the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._names = {token: name for name, token in tokenizer.vocabulary().items()}
        self._lead_in = len(tokenizer.decode(tokenizer.lead_in))
        self._known: dict[int, bytes] = {}

    def data(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._find(token)
        return self._known[token]

    def shown(self, token: int) -> bytes:
        """What the token adds to a reply's text."""
        return b"" if token in self._tokenizer.special_ids else self.data(token)

    def string(self, token: int) -> str:
        data = self.data(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)  # as OpenAI writes it

    def _find(self, token: int) -> bytes:
        tokenizer, name = self._tokenizer, self._names.get(token, "")
        if token in tokenizer.special_ids:
            return name.encode()
        text = tokenizer.decode([*tokenizer.lead_in, token])[self._lead_in :]
        if INCOMPLETE in text and tokenizer.is_byte(token):
            return bytes.fromhex(name[3:5])
        if INCOMPLETE in text and all(character in _BYTES for character in name):
            return bytes(_BYTES[character] for character in name)
        return text.encode()

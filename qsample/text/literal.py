"""Tokenize text as text, even where it spells a special token."""

import secrets
from collections.abc import Sequence

import tokenizers

LONG = 2048  # characters from which a text is worth releasing the GIL for


def encoding_of(core: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
    """Encode a text. A long one goes as a batch, since only that releases the GIL for the engine's thread."""
    if len(text) < LONG:
        return core.encode(text, add_special_tokens=add_special_tokens)
    return core.encode_batch([text], add_special_tokens=add_special_tokens)[0]


class Literal:
    """A copy of a tokenizer whose special tokens have names that nobody can guess. The two share their model."""

    def __init__(self, core: tokenizers.Tokenizer) -> None:
        self._twin = twin = tokenizers.Tokenizer(core.model)
        twin.normalizer, twin.pre_tokenizer = core.normalizer, core.pre_tokenizer
        self._secret = f"{secrets.randbelow(10**24):024}"
        added = core.get_added_tokens_decoder()
        self._special = {index: token.content for index, token in added.items() if token.special}
        names = {
            index: self._renamed(token.content) if token.special else token.content for index, token in added.items()
        }
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        twin.add_tokens(
            [
                tokenizers.AddedToken(names[index], **{flag: getattr(token, flag) for flag in flags})
                for index, token in added.items()
            ]
        )
        self._original = {twin.token_to_id(name): index for index, name in names.items()}

    def encode(self, text: str) -> list[int]:
        return self.encode_between([text])

    def encode_between(self, pieces: Sequence[str]) -> list[int]:
        """Encode pieces that alternate between text and a special token, which strips nearby spaces as usual."""
        text = "".join(self._renamed(piece) if index % 2 else piece for index, piece in enumerate(pieces))
        encoding, ids = encoding_of(self._twin, text), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._original:
                ids.append(self._original[token])
            elif token in self._special and self._special[token] in text[start:end]:
                # A unigram model has its special tokens among its own pieces.
                ids += [each.id for character in self._special[token] for each in self._twin.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    def _renamed(self, name: str) -> str:
        return f"{name[0]}{self._secret}{name}"

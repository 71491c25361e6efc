"""Text to token ids, and back."""

import re
from collections.abc import Sequence
from functools import cached_property

import tokenizers

from qsample.bundle import TOKENIZER, Bundle
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.limits import MAX_CHARACTERS
from qsample.text.literal import Literal, encoding_of

CHARACTERS_PER_TOKEN = 32  # the highest average that a prompt may have; prose has about four
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        self.core = _load(bundle)
        self._context = bundle.manifest.max_context
        self.max_characters = min(CHARACTERS_PER_TOKEN * self._context, MAX_CHARACTERS)  # the longest prompt
        added = self.core.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self.added = frozenset(token.content for token in added.values())
        self.special_ids = frozenset(self.special.values())
        # Decoded before an output, so that a decoder which strips the first space of a text leaves the output's alone.
        self.lead_in = self.encode_plain("a")

    def check_length(self, characters: int, field: str = "messages") -> None:
        if characters > self.max_characters:
            message = (
                f"the prompt has over {self.max_characters} characters, which cannot fit in the context of "
                f"{self._context} tokens. Shorten it, or use a larger --max-context."
            )
            raise ParameterError(message, field=field, code="context_length_exceeded")

    def encode(self, text: str) -> list[int]:
        """Encode a raw prompt as transformers does: with BOS if the model uses one, and special tokens recognised."""
        return encoding_of(self.core, check_text(text, "prompt"), add_special_tokens=True).ids

    def encode_plain(self, text: str, field: str = "prompt") -> list[int]:
        """Encode text with no BOS. An error names `field` as the text's source."""
        return encoding_of(self.core, check_text(text, field)).ids

    def encode_each(self, texts: Sequence[str], field: str) -> list[list[int]]:
        checked = [check_text(text, field) for text in texts]
        return [each.ids for each in self.core.encode_batch_fast(checked, add_special_tokens=False)]

    @cached_property
    def literal(self) -> Literal:
        return Literal(self.core)

    def vocabulary(self) -> dict[str, int]:
        return self.core.get_vocab()

    def name(self, token: int) -> str:
        return self.core.id_to_token(token) or ""

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.core.decode(ids, skip_special_tokens=skip_special_tokens)

    def decode_each(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return self.core.decode_batch(sequences, skip_special_tokens=True)

    def is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self.name(token)))


def _load(bundle: Bundle) -> tokenizers.Tokenizer:
    path = bundle.file(TOKENIZER)
    try:
        core = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:
        raise QsampleError(f"cannot load {path}: {first_line(error)}") from error
    core.no_padding()  # transformers saves whatever its last call used
    core.no_truncation()
    return core


def check_text(text: str, field: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        what = "the prompt" if field in ("prompt", "messages") else field
        raise ParameterError(f"{what} is not valid Unicode at character {error.start + 1}", field=field) from None
    return text

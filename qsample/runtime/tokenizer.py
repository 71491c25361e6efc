"""Text and conversations to token ids, and back."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from qsample.bundle import CHAT_TEMPLATE, TOKENIZER, Bundle
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.runtime.chat import ChatTemplate, check_messages

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Tokenizer:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._core = self._load()
        added = self._core.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in added.items() if token.special}
        self.special_ids = frozenset(self._special.values())
        # Decoded before an output, so that a decoder which strips the first space of a text leaves the output's alone.
        self.lead_in = self.encode_plain("a")

    def encode(self, text: str) -> list[int]:
        """Raw text, as transformers encodes it: with BOS if the model uses one, and special tokens recognised."""
        return self._core.encode(_check_text(text)).ids

    def encode_plain(self, text: str) -> list[int]:
        """With no BOS."""
        return self._core.encode(_check_text(text), add_special_tokens=False).ids

    def vocabulary(self) -> dict[str, int]:
        return self._core.get_vocab()

    def as_json(self) -> str:
        return self._core.to_str()

    def decode(self, ids: Sequence[int]) -> str:
        return self._core.decode(ids, skip_special_tokens=True)

    def is_byte(self, token: int) -> bool:
        return bool(_BYTE_TOKEN.fullmatch(self._core.id_to_token(token) or ""))

    def encode_chat(self, messages: Any) -> list[int]:
        """A conversation through the template. A special token spelled out in a message stays plain text."""
        guard = secrets.token_hex(16)  # breaks such a spelling until the template's own special tokens are found

        def disarm(value: Any) -> Any:
            if not isinstance(value, str):
                return value
            return self._spelled.sub(lambda found: found[0][0] + guard + found[0][1:], value)

        safe = [{key: disarm(value) for key, value in message.items()} for message in check_messages(messages)]
        text = _check_text(self._template.render(safe))
        if guard not in text:
            return self.encode_plain(text)
        ids = []
        for index, piece in enumerate(self._spelled.split(text)):
            if index % 2:
                ids.append(self._special[piece])
            else:
                ids += self._literal.encode(piece.replace(guard, ""), add_special_tokens=False).ids
        return ids

    @cached_property
    def _spelled(self) -> re.Pattern[str]:
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = self._load()
        literal.encode_special_tokens = True
        return literal

    @cached_property
    def _template(self) -> ChatTemplate:
        manifest = self._bundle.manifest
        if CHAT_TEMPLATE not in manifest.files:
            raise QsampleError("this model has no chat template; give it a raw prompt")
        return ChatTemplate(self._bundle.file(CHAT_TEMPLATE).read_text("utf-8"), manifest.generation.special_tokens)

    def _load(self) -> tokenizers.Tokenizer:
        path = self._bundle.file(TOKENIZER)
        try:
            core = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:
            raise QsampleError(f"cannot load {path}: {first_line(error)}") from error
        core.no_padding()  # transformers saves whatever its last call used
        core.no_truncation()
        return core


def _check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ParameterError(f"the prompt is not valid Unicode at character {error.start + 1}") from None
    return text

"""Render messages as ids. Only the template can write special tokens: one that a message spells out stays text."""

import re
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from qsample.errors import ParameterError, QsampleError
from qsample.text import template
from qsample.text.messages import has_parts, plain_data, text_of
from qsample.text.tokenizer import Tokenizer, check_text

# Where a message could spell a special token, the first character is replaced by _GUARD and its code point while the
# template runs. Both are digits, which a template's filters leave alone.
_GUARD = f"{secrets.randbelow(10**24):024}"
_HIDDEN = re.compile(rf"{_GUARD}(\d{{7}})")
_END = f"{secrets.randbelow(10**24):024} "  # ends a message to continue; its space shows if the template trims
_PROBE_CHARACTERS = 1 << 16

Variables = dict[str, Any]


class Renderer:
    def __init__(self, tokenizer: Tokenizer, special_tokens: Mapping[str, str]) -> None:
        """`special_tokens` are the variables that every template gets, such as `bos_token`."""
        self._tokenizer, self._special_tokens = tokenizer, special_tokens
        self._longest = max(map(len, tokenizer.special), default=0)

    def encode(
        self, source: str, variables: Variables, continues: bool, add_markup: Callable[[Variables], Variables]
    ) -> tuple[str, list[int]]:
        """Return a prompt and its ids. What `add_markup` writes into the variables counts as the template's own."""
        tokenizer, hidden = self._tokenizer, 0

        def hide(text: str) -> str:
            nonlocal hidden
            safe = self._hide(text)
            hidden += len(safe) - len(text)
            return safe

        variables = add_markup({name: plain_data(value, name, hide) for name, value in variables.items()})
        limit = tokenizer.max_characters + 4 * hidden
        if continues:
            *earlier, last = variables["messages"]
            variables["messages"] = [*earlier, last | {"content": text_of(last) + _END}]
            variables["add_generation_prompt"] = False
        guarded = self.render(source, variables, limit)
        if len(guarded) > limit:
            tokenizer.check_length(len(guarded))
        pieces = self._special.split(_before_end(guarded) if continues else guarded)  # text, a special token, text, ...
        pieces = [_reveal(piece) for piece in pieces]
        text = check_text("".join(pieces), "messages")
        tokenizer.check_length(len(text))
        if not hidden or self._special.split(text) == pieces:
            return text, tokenizer.encode_plain(text)
        return text, tokenizer.literal.encode_between(pieces)

    def render(self, source: str, variables: Variables, limit: int = _PROBE_CHARACTERS) -> str:
        variables = {**self._special_tokens, **variables}
        try:
            return template.render(source, variables, limit)
        except QsampleError:
            if not has_parts(variables["messages"]):
                raise
        joined = [message | {"content": text_of(message)} for message in variables["messages"]]
        return template.render(source, variables | {"messages": joined}, limit)  # some templates take only strings

    def _hide(self, text: str) -> str:
        text = self._special.sub(lambda found: _hidden(found[0]), text)
        end = len(text.rstrip())  # the next part, or the template's own text, might complete what stands here
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._beginnings and not text[start].isalnum():
                return text[:start] + _hidden(text[start:])
        return text

    @cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokenizer.special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _beginnings(self) -> frozenset[str]:
        return frozenset(name[:end] for name in self._tokenizer.special for end in range(1, len(name)))


def _before_end(rendered: str) -> str:
    before, end, after = rendered.rpartition(_END.strip())
    if not end:
        message = "continue_final_message is set, and the chat template leaves that message out"
        raise ParameterError(message, field="continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def _hidden(text: str) -> str:
    return f"{_GUARD}{ord(text[0]):07}{text[1:]}"


def _reveal(text: str) -> str:
    return _HIDDEN.sub(lambda found: chr(min(int(found[1]), 0x10FFFF)), text)

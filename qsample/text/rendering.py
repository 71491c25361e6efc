"""Render messages as ids. Only the template can write special tokens: one that a message spells out stays text."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from qsample.bundle.vision import Vision
from qsample.errors import ParameterError, QsampleError
from qsample.text import template
from qsample.text.messages import IMAGE_IN_TEXT, Message, has_parts, plain_data, text_of
from qsample.text.tokenizer import Tokenizer, check_text

# Where a message could spell a special token, the first character is replaced by _GUARD and its code point while the
# template runs. Both are digits, which a template's filters leave alone.
_GUARD = f"{secrets.randbelow(10**24):024}"
_HIDDEN = re.compile(rf"{_GUARD}(\d{{7}})")
_END = f"{secrets.randbelow(10**24):024} "  # ends a message to continue; its space shows if the template trims
_PROBE_CHARACTERS = 1 << 16

Variables = dict[str, Any]


class Renderer:
    def __init__(self, tokenizer: Tokenizer, special_tokens: Mapping[str, str], vision: Vision | None = None) -> None:
        """`special_tokens` are the variables that every template gets, such as `bos_token`."""
        self._tokenizer, self._special_tokens = tokenizer, special_tokens
        self._vision, self._needs_parts = vision, dict[str, bool]()  # by the template's source
        self._longest = max(map(len, tokenizer.special), default=0)

    def encode(
        self,
        source: str,
        variables: Variables,
        continues: bool,
        add_markup: Callable[[Variables], Variables],
        images: Sequence[tuple[int, int]] = (),
    ) -> tuple[str, list[int]]:
        """Return a prompt and its ids. What `add_markup` writes into the variables counts as the template's own.

        `images` has the width and the height of each image in the messages.
        """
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
        if images:
            guarded = self._with_images(source, variables, limit, guarded, images)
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
        if "image" in source and self._shows_only_parts(source):
            variables["messages"] = list(map(_in_parts, variables["messages"]))
        try:
            return template.render(source, variables, limit)
        except QsampleError:
            if not has_parts(variables["messages"]):
                raise
        return template.render(source, _joined(variables), limit)  # some templates take only strings

    def render_each(
        self, source: str, conversations: list[list[Message]], now: datetime | None
    ) -> list[template.Outcome]:
        """Render many conversations whose contents are strings, as `template.render_each` does."""
        if "image" in source and self._shows_only_parts(source):
            conversations = [list(map(_in_parts, messages)) for messages in conversations]
        cases = [{**self._special_tokens, "messages": messages} for messages in conversations]
        return template.render_each(source, cases, now, _PROBE_CHARACTERS)

    def _with_images(
        self, source: str, variables: Variables, limit: int, rendered: str, images: Sequence[tuple[int, int]]
    ) -> str:
        """Replace each image's placeholder by all its tokens."""
        from qsample.images.tiles import text_for

        vision = self._vision
        assert vision is not None
        if vision.placeholder not in rendered and IMAGE_IN_TEXT not in rendered:  # the template knows only text
            rendered = self.render(source, _joined(variables), limit)
        first, *others = rendered.replace(IMAGE_IN_TEXT, vision.placeholder).split(vision.placeholder)
        if len(others) != len(images):
            message = f"the chat template writes {len(others)} images, and the messages have {len(images)}"
            raise ParameterError(message, field="messages")
        return first + "".join(text_for(vision, size) + after for size, after in zip(images, others, strict=True))

    def _shows_only_parts(self, source: str) -> bool:
        """Whether the template would leave out, or fail on, a message whose content is a string."""

        def shows(message: Message) -> bool:
            with suppress(QsampleError):
                return _GUARD in template.render(
                    source, {**self._special_tokens, "messages": [message]}, _PROBE_CHARACTERS
                )
            return False

        if source not in self._needs_parts:
            plain = {"role": "user", "content": _GUARD}
            self._needs_parts[source] = not shows(plain) and shows(_in_parts(plain))
        return self._needs_parts[source]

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


def _joined(variables: Variables) -> Variables:
    return variables | {"messages": [message | {"content": text_of(message)} for message in variables["messages"]]}


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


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

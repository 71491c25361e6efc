"""Encodes a conversation. Only the template can write special tokens: one that a message spells out stays text."""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from qsample.bundle import CHAT_TEMPLATE, Bundle
from qsample.bundle.folder import template_file
from qsample.bundle.reply_formats import ReasoningFormat, ToolFormat
from qsample.errors import ParameterError, QsampleError
from qsample.text import conventions, template
from qsample.text.messages import Message, has_parts, plain_data, read_messages, text_of
from qsample.text.tokenizer import Tokenizer, check_text
from qsample.text.tool_history import GENERIC, for_template, has_calls, in_generic_form
from qsample.text.tools import read_choice, read_tools
from qsample.text.turn import ChatPrompt, Turn

# Where a message could spell a special token, the first character is replaced by _GUARD and its code point while the
# template runs. Both are digits, which a template's filters leave alone.
_GUARD = f"{secrets.randbelow(10**24):024}"
_HIDDEN = re.compile(rf"{_GUARD}(\d{{7}})")
_END = f"{secrets.randbelow(10**24):024} "  # ends a message to continue; its space shows if the template trims
_PROBE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class ChatOptions:
    """The keyword arguments of `LLM.chat` that shape the prompt."""

    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: Any = True
    chat_template_kwargs: Any = None
    continue_final_message: bool = False


class Chat:
    def __init__(
        self,
        bundle: Bundle,
        tokenizer: Tokenizer,
        tool_formats: Sequence[ToolFormat],
        reasoning_formats: Sequence[ReasoningFormat],
    ) -> None:
        """The tool and reasoning formats are candidates: the chat template decides which of them apply."""
        self._bundle, self._tokenizer = bundle, tokenizer
        self._tool_formats, self._reasoning_formats = tool_formats, reasoning_formats
        self._longest = max(map(len, tokenizer.special), default=0)

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        source, formats = self._source, self._reasoning_formats
        return next((form for form in formats if form.closing in source or form.opening in source), None)

    def encode(self, messages: Any, options: ChatOptions) -> ChatPrompt:
        length = 0

        def count(text: str) -> str:
            nonlocal length
            length += len(text)
            self._tokenizer.check_length(length, "messages")
            return text

        messages = read_messages(messages, count)
        tools = read_tools(plain_data(options.tools or [], "tools", count))
        choice = read_choice(tools, options.tool_choice, options.parallel_tool_calls)
        variables = _variables(plain_data(options.chat_template_kwargs or {}, "chat_template_kwargs", count))
        conversation = _digests([tools, variables], messages)
        source, form = self._source, GENERIC
        if choice or has_calls(messages):
            own, shows_calls = self._tool_support
            messages = for_template(messages, short_ids=bool(own and own.short_ids))
            if own:
                source, form = self._tool_source, own
                variables["tools"] = tools if choice else None
            elif choice or not shows_calls:
                messages = in_generic_form(messages, tools if choice else [])

        continues = bool(options.continue_final_message)
        text, ids = self._encode(source, variables, messages, continues)
        reasoning, is_reasoning = self.reasoning, False
        if reasoning is not None:
            begun = text_of(messages[-1]) if continues else ""
            is_reasoning = text.rstrip().endswith(reasoning.opening) or _is_open(reasoning, begun)
            reasoning = reasoning if is_reasoning or not begun else None
        return ChatPrompt(ids, Turn(choice, form, reasoning, is_reasoning, continues), conversation)

    def _encode(
        self, source: str, variables: dict[str, Any], messages: list[Message], continues: bool
    ) -> tuple[str, list[int]]:
        tokenizer, hidden = self._tokenizer, 0

        def hide(text: str) -> str:
            nonlocal hidden
            safe = self._hide(text)
            hidden += len(safe) - len(text)
            return safe

        variables = {name: plain_data(value, name, hide) for name, value in variables.items()}
        messages = plain_data(messages, "messages", hide)
        limit = tokenizer.max_characters + 4 * hidden
        if continues:
            messages[-1] = messages[-1] | {"content": text_of(messages[-1]) + _END}
            variables["add_generation_prompt"] = False
        guarded = self._render(source, variables | {"messages": messages}, limit)
        if len(guarded) > limit:
            tokenizer.check_length(len(guarded))
        pieces = self._special.split(_before_end(guarded) if continues else guarded)  # text, a special token, text, ...
        pieces = [_reveal(piece) for piece in pieces]
        text = check_text("".join(pieces), "messages")
        tokenizer.check_length(len(text))
        if not hidden or self._special.split(text) == pieces:
            return text, tokenizer.encode_plain(text)
        return text, tokenizer.literal.encode_between(pieces)

    def _hide(self, text: str) -> str:
        text = self._special.sub(lambda found: _hidden(found[0]), text)
        end = len(text.rstrip())  # the next part, or the template's own text, might complete what stands here
        for start in range(max(0, end - self._longest), end):
            if text[start:end] in self._beginnings and not text[start].isalnum():
                return text[:start] + _hidden(text[start:])
        return text

    def _render(self, source: str, variables: dict[str, Any], limit: int) -> str:
        variables = self._bundle.manifest.generation.special_tokens | variables
        try:
            return template.render(source, variables, limit)
        except QsampleError:
            if not has_parts(variables["messages"]):
                raise
        joined = [message | {"content": text_of(message)} for message in variables["messages"]]
        return template.render(source, variables | {"messages": joined}, limit)  # some templates take only strings

    @cached_property
    def _tool_support(self) -> conventions.ToolSupport:
        render = partial(self._render, self._tool_source, limit=_PROBE_CHARACTERS)
        return conventions.tool_support(render, self._tool_formats)

    @cached_property
    def _tool_source(self) -> str:
        name = template_file("tool_use")
        if name not in self._bundle.manifest.files:
            return self._source
        return self._bundle.file(name).read_text("utf-8", "replace")

    @cached_property
    def _source(self) -> str:
        if CHAT_TEMPLATE not in self._bundle.manifest.files:
            raise QsampleError("this model has no chat template; give it a raw prompt", field="messages")
        return self._bundle.file(CHAT_TEMPLATE).read_text("utf-8", "replace")

    @cached_property
    def _special(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokenizer.special, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _beginnings(self) -> frozenset[str]:
        return frozenset(name[:end] for name in self._tokenizer.special for end in range(1, len(name)))


def _variables(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.keys() & {"messages", "tools"}:
        message = "chat_template_kwargs must map names to values, and cannot set messages or tools"
        raise ParameterError(message, field="chat_template_kwargs")
    return dict(given)


def _digests(setting: Any, messages: list[Message]) -> list[bytes]:
    running, digests = hashlib.sha256(json.dumps(setting).encode()), []
    for message in messages:
        running.update(json.dumps(message).encode())
        digests.append(running.digest())
    return digests


def _before_end(rendered: str) -> str:
    before, end, after = rendered.rpartition(_END.strip())
    if not end:
        message = "continue_final_message is set, and the chat template leaves that message out"
        raise ParameterError(message, field="continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


def _is_open(reasoning: ReasoningFormat, text: str) -> bool:
    return text.lstrip().startswith(reasoning.opening) and reasoning.closing not in text


def _hidden(text: str) -> str:
    return f"{_GUARD}{ord(text[0]):07}{text[1:]}"


def _reveal(text: str) -> str:
    return _HIDDEN.sub(lambda found: chr(min(int(found[1]), 0x10FFFF)), text)

"""Take a reply apart as it arrives: its reasoning, its text and its tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from qsample.bundle.reply_formats import ID
from qsample.text.quoted_arguments import as_json
from qsample.text.tool_history import GENERIC, ID_PATTERN, short_id
from qsample.text.turn import Turn

_FIRST_MARK = 0xD800  # a special token is read as a lone surrogate, which no decoded text holds


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Piece:
    """A part of an output, or all of it, split into text, reasoning and tool calls."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    after_calls: str = ""  # the end of `text`, when that is a further call that was cut short

    def __add__(self, later: "Piece") -> "Piece":
        return Piece(
            self.text + later.text,
            self.reasoning + later.reasoning,
            self.calls + later.calls,
            self.after_calls + later.after_calls,
        )

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls)


class _Stage(Enum):
    START = auto()
    REASONING = auto()
    TEXT = auto()
    CALLS = auto()


class Reader:
    """Parses a streamed reply, with the same result however it is split. A tool call is returned once it is whole."""

    def __init__(self, turn: Turn, markers: Mapping[str, int], key: object, is_document: bool = False) -> None:
        """`key` seeds the calls' ids. With `is_document`, the text is JSON, which calls replace and never follow."""
        self._turn, self._key = turn, key
        self._marks = {name: chr(_FIRST_MARK + index) for index, name in enumerate(markers)}
        self.marks = {token: self._marks[name] for name, token in markers.items()}  # a marker token's form in `feed`
        self.shows_markers = False  # whether a marker token in the text or reasoning is shown by its name
        self._at_start = is_document or turn.tool_format.at_start
        self._stage = _Stage.REASONING if turn.is_reasoning else _Stage.START if turn.reasoning else _Stage.TEXT
        self._held = ""
        self._strips = not turn.continues and bool(turn.tools or turn.is_reasoning)  # whether to drop leading space
        self._has_text = False
        self._calls: list[tuple[str, str]] = []  # the names and arguments so far
        self.has_ended = False  # whether the reply is over, whatever the model writes next

    @property
    def is_reasoning(self) -> bool:
        return self._stage is _Stage.REASONING

    @property
    def lacks_call(self) -> bool:
        """Whether the reply has no whole tool call, though it has begun one or is required to make one."""
        tools = self._turn.tools
        return not self._calls and (self._stage is _Stage.CALLS or bool(tools and tools.is_required))

    def feed(self, text: str, is_last: bool) -> Piece:
        self._held += text
        if self._stage is _Stage.START:
            self._begin(is_last)
        reasoning = self._read_reasoning(is_last) if self.is_reasoning else ""
        text = self._read_text(is_last) if self._stage is _Stage.TEXT else ""
        calls: list[Call] = []
        while self._stage is _Stage.CALLS and not self.has_ended and (call := self._read_call()):
            calls.append(call)
        is_cut_short = is_last and self._stage is _Stage.CALLS and not self.has_ended
        rest = self._unmarked(self._unfinished_call()) if is_cut_short else ""
        return Piece(self._unmarked(text) + rest, self._unmarked(reasoning), tuple(calls), rest if self._calls else "")

    def _begin(self, is_last: bool) -> None:
        assert self._turn.reasoning is not None
        opening = self._marked(self._turn.reasoning.opening)
        if self._held.startswith(opening):
            self._stage, self._held, self._strips = _Stage.REASONING, self._held.removeprefix(opening), True
        elif is_last or not opening.startswith(self._held):
            self._stage = _Stage.TEXT

    def _read_reasoning(self, is_last: bool) -> str:
        assert self._turn.reasoning is not None
        closing = self._marked(self._turn.reasoning.closing)
        reasoning = self._take_until([closing], is_last)
        if self._held.startswith(closing):
            self._stage, self._held, self._strips = _Stage.TEXT, self._held.removeprefix(closing), True
        return reasoning

    def _read_text(self, is_last: bool) -> str:
        form, openings = self._turn.tool_format, []
        if self._turn.tools is not None:
            openings = [self._marked(prefix + form.opening) for prefix in (form.optional_prefix, "")]
        if self._at_start:
            held = self._held if self._turn.reasoning is None else self._held.lstrip()
            openings = [each for each in openings if not self._has_text and each.startswith(held[: len(each)])]
        text = self._take_until(openings, is_last)
        self._has_text = self._has_text or bool(text) or (self._at_start and not openings)
        if self._held.startswith(tuple(openings)):
            self._stage = _Stage.CALLS
        return text

    def _take_until(self, markers: Sequence[str], is_last: bool) -> str:
        """Take the text that certainly precedes every marker, less trailing space. The marker and the rest wait."""
        held = self._held.lstrip() if self._strips else self._held
        if found := [at for marker in markers if (at := held.find(marker)) >= 0]:
            taken, self._held = held[: min(found)].rstrip(), held[min(found) :]
        elif is_last or not markers:
            taken, self._held = held, ""
        else:
            starts = range(max(0, len(held) - max(map(len, markers))), len(held) + 1)
            end = next(at for at in starts if any(marker.startswith(held[at:]) for marker in markers))
            taken = held[:end].rstrip()
            self._held = held[len(taken) :]
        self._strips = self._strips and not taken
        return taken

    def _read_call(self) -> Call | None:
        form, escaped = self._turn.tool_format, lambda text: re.escape(self._marked(text))
        first = f"(?:{escaped(form.optional_prefix)})?{escaped(form.before)}"
        lead = escaped(form.between or "") if self._calls else first
        middle = ID_PATTERN.join(map(escaped, form.middle.split(ID)))
        head = re.match(rf"{lead}{escaped(form.head)}([\w.-]+){middle}(?={{)", self._held)
        if head is None or (found := self._arguments(head.end())) is None:
            return None
        arguments, end = found
        # A model that was never taught the generic form tends to repeat its calls until the context is full.
        self.has_ended = form is GENERIC and (head[1], arguments) in self._calls
        self._held, self._calls = self._held[end:], [*self._calls, (head[1], arguments)]
        return None if self.has_ended else Call(short_id((self._key, len(self._calls))), head[1], arguments)

    def _arguments(self, start: int) -> tuple[str, int] | None:
        """Return a call's arguments as JSON and the offset where the call ends, or None if it is not yet whole."""
        held, form = self._held, self._turn.tool_format
        tail = self._marked(form.tail)
        if form.quote:
            for end in (found.start() for found in re.finditer(re.escape(tail), held)):
                if arguments := as_json(held[start:end], self._marked(form.quote)):
                    return arguments, end + len(tail)
            return None
        with suppress(ValueError, RecursionError):
            _, end = json.JSONDecoder().raw_decode(held, start)
            if held.startswith(tail, end):
                return held[start:end], end + len(tail)
        return None

    def _unfinished_call(self) -> str:
        """Return a call that was cut short as text, so that nothing is lost."""
        form = self._turn.tool_format
        if not self._calls:
            return self._held
        between, after = self._marked(form.between or ""), self._marked(form.after)
        return "" if between.startswith(self._held) or self._held == after else self._held.removeprefix(between)

    def _marked(self, text: str) -> str:
        for name, mark in self._marks.items():
            text = text.replace(name, mark)
        return text

    def _unmarked(self, text: str) -> str:
        for name, mark in self._marks.items():
            text = text.replace(mark, name if self.shows_markers else "")
        return text

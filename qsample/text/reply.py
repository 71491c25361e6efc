"""Take a reply's answer apart as it arrives: its text and its tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qsample.bundle.reply_formats import ARGUMENTS, CallSyntax
from qsample.text.call_reading import CallPattern
from qsample.text.markup import BLANKS, MAY_SPACE, Markers, Sign, cut_at, sign_of, until
from qsample.text.notations.plain import Kinds
from qsample.text.tool_history import short_id
from qsample.text.turn import Turn, first_call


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


class Reader:
    """Takes text with its special tokens marked. It gives the same result however that is split, and calls whole."""

    def __init__(
        self, turn: Turn, markers: Markers, kinds: Mapping[str, Kinds], key: object, is_document: bool
    ) -> None:
        """`key` seeds the calls' ids. With `is_document`, the text is JSON, which calls replace and never follow."""
        assert turn.tools is not None
        self._tools, self._form = turn.tools, turn.tool_format
        self._markers, self._kinds, self._key = markers, kinds, key
        self._prefix = markers.marked(self._form.optional_prefix)
        self._only_at_start = is_document or self._form.at_start
        openings = [
            until(first_call(syntax, markers), ARGUMENTS)
            if self._form.at_start
            else markers.exact(syntax.opening.strip())
            for syntax in self._form.syntaxes
        ]
        self._openings = [sign_of(atoms) for atoms in openings]
        self._openings += [sign_of((self._prefix,))] if self._prefix in markers.tokens else []
        self._held = ""
        self._strips = not turn.continues  # whether to drop leading space
        self._is_calling = False
        self._syntax: CallSyntax | None = None  # that of the calls so far
        self._patterns = [(syntax, CallPattern(syntax, syntax.before, markers)) for syntax in self._form.syntaxes]
        self._calls: list[tuple[str, str]] = []  # their names and arguments
        self.has_ended = False  # whether the reply is over, whatever the model writes next

    @property
    def lacks_call(self) -> bool:
        """Whether the reply has no whole tool call, though it has begun one or is required to make one."""
        return not self._calls and (self._is_calling or self._tools.is_required)

    def feed(self, text: str, is_last: bool) -> Piece:
        self._held += text
        may_end = any(pattern.may_end_in(text) for _, pattern in self._patterns)
        text = "" if self._is_calling else self._read_text(is_last)
        calls: list[Call] = []
        while self._is_calling and may_end and not self.has_ended and (call := self._read_call()):
            calls.append(call)
        rest = self._unfinished_call() if is_last and self._is_calling and not self.has_ended else ""
        return Piece(text + rest, "", tuple(calls), rest if self._calls else "")

    def _read_text(self, is_last: bool) -> str:
        held = self._held.lstrip(BLANKS) if self._strips else self._held
        if self._only_at_start and self._openings:
            start = held.lstrip(BLANKS)
            names = [found.groupdict().get("name") for sign in self._openings if (found := sign.whole.match(start))]
            self._is_calling = any(name is None or name in self._tools.schemas for name in names)
            undecided = (sign.begun.match(start) and not sign.whole.match(start) for sign in self._openings)
            if self._is_calling or (not is_last and any(undecided)):
                return ""
            self._openings = []
        taken, self._held, opening = cut_at(held, self._openings, is_last)
        self._strips, self._is_calling = self._strips and not taken, opening is not None
        return taken

    def _read_call(self) -> Call | None:
        start = len(self._held) - len(self._held.lstrip(BLANKS).removeprefix(self._prefix))
        for syntax, pattern in self._patterns:
            if found := pattern.read(self._held, start, self._kinds):
                name, arguments, end = found
                self._patterns = [(syntax, CallPattern(syntax, syntax.between or "", self._markers))]
                # A model that has only our prompt to go by tends to repeat its calls until the context is full.
                self.has_ended = bool(self._form.prompt) and (name, arguments) in self._calls
                self._held, self._syntax, self._calls = self._held[end:], syntax, [*self._calls, (name, arguments)]
                return None if self.has_ended else Call(short_id((self._key, len(self._calls))), name, arguments)
        return None

    def _unfinished_call(self) -> str:
        """Return a call that was cut short as text, so that nothing is lost."""
        held, syntax = self._held.strip(BLANKS), self._syntax

        def sign(text: str) -> Sign:
            return sign_of((*self._markers.elastic(text), MAY_SPACE))

        if syntax is None:
            is_empty_list = self._form.may_be_empty and sign(self._form.before + self._form.after).whole.fullmatch(held)
            return "" if is_empty_list else self._held.lstrip(BLANKS)
        if any(sign(text).begun.fullmatch(held) for text in (syntax.between or "", syntax.after)):
            return ""
        between = sign(syntax.between or "").whole.match(held)
        return held[between.end() :] if between else held

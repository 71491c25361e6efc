"""Read what comes before a reply's answer, as it arrives: its reasoning and, with some models, a preamble."""

from collections.abc import Iterable
from enum import Enum, auto

from qsample.text.markup import BLANKS, Markers, cut_at, lead_of, sign_of
from qsample.text.turn import Turn, first_call


class _Stage(Enum):
    START = auto()  # of the reply, or of one of its messages
    REASONING = auto()
    PREAMBLE = auto()
    GAP = auto()  # between the reasoning and the answer
    ENDED = auto()


class Thoughts:
    """Takes text with its special tokens marked. It gives the same result however that is split, and can be copied."""

    def __init__(self, turn: Turn, markers: Markers) -> None:
        assert turn.reasoning is not None
        self._turn, self._markers, form = turn, markers, turn.reasoning
        self._opening, self._closing = markers.marked(form.opening), markers.marked(form.closing)
        self._preamble, self._answers = markers.marked(form.preamble), list(map(markers.marked, form.answers))
        self._ends = [sign_of(tuple(self._closing)), *(sign_of(atoms) for _, atoms in turn.interruptions(markers))]
        syntaxes = turn.tool_format.syntaxes if turn.tools and form.answers else ()
        self._calls = [sign_of(lead_of(first_call(syntax, markers))) for syntax in syntaxes]
        self._stage = _Stage.REASONING if turn.is_reasoning else _Stage.START
        self._strips = not turn.continues  # whether to drop leading space
        self._is_answering = False  # whether an answer's header has been read
        self.end = self._closing[0] if self._answers and self._closing[0] in markers.tokens else ""  # of an answer
        self.held = ""  # what is not yet known to be reasoning. Once that has ended, the start of the answer
        self._was_closed = self._has_preamble = False

    @property
    def is_reasoning(self) -> bool:
        return self._stage is _Stage.REASONING

    @property
    def has_ended(self) -> bool:
        return self._stage is _Stage.ENDED

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the reasoning and the preamble that have become certain."""
        self.held += text
        read, stage = {_Stage.REASONING: "", _Stage.PREAMBLE: ""}, None
        while stage is not self._stage and not self.has_ended:
            stage = self._stage
            if stage in read:
                read[stage] += self._read_block(is_last)
            elif stage is _Stage.GAP:
                self.held = self.held.lstrip(self._turn.gap)
                self._stage = _Stage.ENDED if self.held or is_last else stage
            else:
                (self._read_header if self._answers else self._begin)(is_last)
        self._has_preamble = self._has_preamble or bool(read[_Stage.PREAMBLE])
        return read[_Stage.REASONING], read[_Stage.PREAMBLE] + "\n\n" * (self._has_preamble and self._is_answering)

    def is_closed_by(self, stops: Iterable[str]) -> bool:
        """Whether the reasoning has ended with one of these stop strings, by which a caller asks for nothing more."""
        return self._was_closed and self._closing in (self._markers.marked(stop.strip()) for stop in stops)

    def way_out(self) -> str:
        """Return what has yet to be written to end the reasoning. With tools, the model chooses the next header."""
        if self.is_reasoning:
            due = self._closing
        elif self._stage is _Stage.START and self._was_closed and not self._turn.tools:
            due = self._answers[0]
        else:
            return ""
        return due[next(count for count in range(len(due) - 1, -1, -1) if self.held.endswith(due[:count])) :]

    def _begin(self, is_last: bool) -> None:
        text = self.held.lstrip(BLANKS)
        if text.startswith(self._opening):
            self._enter(_Stage.REASONING, text.removeprefix(self._opening))
        elif is_last or not self._opening.startswith(text):
            self._stage = _Stage.ENDED

    def _read_header(self, is_last: bool) -> None:
        """Any header that is not the reasoning's, a preamble's or a call's begins the answer."""
        text = self.held.lstrip(BLANKS)
        start, end = self._opening[0], self._opening[-1]  # special tokens, which every header has at its ends
        is_header = text.startswith(start) and {start, end} <= self._markers.tokens.keys()
        known = {self._opening: _Stage.REASONING} | dict.fromkeys(self._answers, _Stage.ENDED)
        known |= {self._preamble: _Stage.PREAMBLE} if self._preamble else {}
        if any(sign.whole.match(text) for sign in self._calls):
            self._enter(_Stage.ENDED, text)
        elif header := next(filter(text.startswith, known), None):
            self._enter(known[header], text.removeprefix(header))
            self._is_answering = self.has_ended
        elif is_header and end in text:
            self._enter(_Stage.ENDED, text.partition(end)[2])
        elif is_header or any(header.startswith(text) for header in known):
            self.held = "" if is_last else self.held
        elif is_last or not any(sign.begun.match(text) for sign in self._calls):
            self._stage = _Stage.ENDED

    def _read_block(self, is_last: bool) -> str:
        held = self.held.lstrip(BLANKS) if self._strips else self.held
        taken, self.held, end = cut_at(held, self._ends, is_last)
        self._strips = self._strips and not taken
        if end is self._ends[0]:
            self._was_closed = True
            after = _Stage.START if self._answers else _Stage.GAP
            self._enter(after, self.held.removeprefix(self._closing))
        elif end is not None:
            self._stage = _Stage.ENDED
        return taken

    def _enter(self, stage: _Stage, held: str) -> None:
        self._stage, self.held, self._strips = stage, held, True

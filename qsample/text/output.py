"""A request's output as text: piece by piece, cut at stop strings, and never half a character."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from qsample.text.grammar import Grammar
from qsample.text.markup import Markers
from qsample.text.reply import Piece, Reader
from qsample.text.spelling import INCOMPLETE, Spelling
from qsample.text.stops import Stops
from qsample.text.thoughts import Thoughts
from qsample.text.tokenizer import Tokenizer
from qsample.text.trimming import Trimmer

if TYPE_CHECKING:
    from qsample.runtime.request import Request


class Readers(NamedTuple):
    """What takes a chat's reply apart."""

    markers: Markers
    thoughts: Thoughts | None
    calls: Reader | None


class Output:
    """Decodes a request's tokens. Call `advance` after each token if `is_eager`, and else at least at the end."""

    def __init__(
        self, tokenizer: Tokenizer, request: "Request", continues: bool, readers: Readers | None = None
    ) -> None:
        """An output that `continues` a text keeps its first space, which some tokenizers would strip."""
        self._tokenizer, self._request = tokenizer, request
        self._markers, self._thoughts, self._reader = readers or Readers(Markers({}), None, None)
        self._stops = None if self._thoughts else self._new_stops()  # they apply to the answer alone
        self._end = self._thoughts.end if self._thoughts else ""  # the mark that ends the answer
        self._trimmer = None if request.params.json_schema is None else Trimmer()
        self.is_eager = bool(self._stops or readers)
        self.whole = Piece()  # all that `advance` has returned
        self.reasoning_tokens = 0
        self._decode: Callable[[list[int]], str] = tokenizer.decode
        self._is_exact = False
        self._grammar: Grammar | None = None
        self._text = ""  # the settled text, which no later token can change, without special tokens
        self._shown: deque[tuple[int, int]] = deque()  # (offset in the text, id) of special tokens not yet released
        self._context = tokenizer.lead_in if continues else []  # settled tokens that affect how later ones decode
        self._fresh: list[int] = []
        self._read = request.prompt_length
        self._released = 0

    def hold_to(self, grammar: Grammar | None, spelling: Spelling) -> None:
        """Decode exactly the bytes that a grammar sees, and finish with `stop` only where `grammar` is complete."""
        self._grammar, self._decode, self._is_exact = grammar, spelling.decode, True

    def advance(self) -> Piece:
        """Return the output that has become safe to show, and finish the request if a stop string has appeared."""
        request, reader, thoughts = self._request, self._reader, self._thoughts
        piece = Piece() if thoughts is None else self._think(thoughts)
        is_cut = thoughts is not None and thoughts.is_closed_by(request.params.stop or ())
        if self._thoughts is None:
            is_cut = self._settle()
            text = self._release()
            if self._end and self._end in text:
                text, request.finish_reason = text.partition(self._end)[0], "stop"
            piece += Piece(text) if reader is None else reader.feed(text, is_last=bool(request.finish_reason))
            if reader is not None and reader.has_ended:
                request.finish_reason = "stop"
        unmarked = partial(self._markers.unmarked, shows_names=not request.params.skip_special_tokens)
        piece = Piece(unmarked(piece.text), unmarked(piece.reasoning), piece.calls, unmarked(piece.after_calls))
        if self._trimmer is not None:
            piece = replace(piece, text=self._trimmer.feed(piece.text, request.finish_reason == "length"))
        self.whole += piece
        if request.finish_reason == "stop" and self._was_cut_short(is_cut):
            request.finish_reason = "length"
        elif request.finish_reason == "stop" and self.whole.calls:
            request.finish_reason = "tool_calls"
        return piece

    def _think(self, thoughts: Thoughts) -> Piece:
        """Read what precedes the answer. Once that has ended, leave only the start of the answer as the text."""
        request, read, was_reasoning = self._request, self._read, thoughts.is_reasoning
        self._settle()
        reasoning, preamble = thoughts.feed(self._release(), is_last=bool(request.finish_reason))
        self.reasoning_tokens += (self._read - read) * bool(was_reasoning or thoughts.is_reasoning or reasoning)
        self._text, self._released = "", 0
        if thoughts.is_closed_by(request.params.stop or ()):
            request.finish_reason = "stop"
        elif thoughts.has_ended:
            self._thoughts, self._stops = None, self._new_stops()
            for character in thoughts.held:
                if character in self._markers.tokens:
                    self._shown.append((len(self._text), self._markers.tokens[character]))
                else:
                    self._text += character
        return Piece(preamble, reasoning)

    def _new_stops(self) -> Stops | None:
        return Stops(self._request.params.stop) if self._request.params.stop else None

    def _settle(self) -> bool:
        """Take in the new tokens. Returns whether a stop string is among them."""
        request, stops = self._request, self._stops
        name = self._read_tokens()
        is_settled = bool(request.finish_reason) or self._may_be_settled()
        if not is_settled and stops is None:
            return False
        addition = self._addition()
        cut = None if stops is None else stops.find(self._text + addition.rstrip(INCOMPLETE), name)
        if cut is not None and request.generated >= (request.params.min_tokens or 0):
            self._text = (self._text + addition)[:cut]
            self._shown = deque(each for each in self._shown if self._is_before_stop(*each))
            request.finish_reason = "stop"
        elif request.finish_reason or (is_settled and addition and not addition.endswith(INCOMPLETE)):
            self._append(addition)
        return cut is not None

    def _read_tokens(self) -> str:
        """Read the request's new tokens. Returns the last token's name if it is special, and otherwise nothing."""
        request, special = self._request, self._tokenizer.special_ids
        new, self._read = request.tokens[self._read :], len(request.tokens)
        if request.finish_reason == "stop" and new and new[-1] in request.stop_ids:
            new.pop()
        for token in new:
            if token not in special:
                self._fresh.append(token)
            elif self._spelled(token):
                self._append(self._addition())
                self._context = self._tokenizer.lead_in
                self._shown.append((len(self._text), token))
        return self._tokenizer.name(new[-1]) if new and new[-1] in special else ""

    def _spelled(self, special: int) -> str:
        """Return the text that a special token adds to the output."""
        if special in self._markers.marks:
            return self._markers.marks[special]
        return "" if self._request.params.skip_special_tokens else self._tokenizer.name(special)

    def _addition(self) -> str:
        return self._decode(self._context + self._fresh)[len(self._decode(self._context)) :]

    def _append(self, addition: str) -> None:
        self._text += addition
        self._context, self._fresh = self._fresh, []

    def _is_before_stop(self, place: int, special: int) -> bool:
        name = self._tokenizer.name(special)
        is_in_a_stop = any(name in stop or stop in name for stop in self._request.params.stop or ())
        return place < len(self._text) or (place == len(self._text) and not is_in_a_stop)

    def _release(self) -> str:
        stops = None if self._request.finish_reason else self._stops
        end = len(self._text) if stops is None else stops.safe_length(self._text, self._released)
        text = ""
        while self._shown and (stops is None or self._shown[0][0] < end):
            place, token = self._shown.popleft()
            text += self._text[self._released : place] + self._spelled(token)
            self._released = max(self._released, place)
        text += self._text[self._released : end]
        self._released = max(self._released, end)
        return text

    def _may_be_settled(self) -> bool:
        """Whether the new tokens' text can be final. In a run of byte tokens, one later bad byte spoils them all."""
        return bool(self._fresh) and (self._is_exact or not self._tokenizer.is_byte(self._fresh[-1]))

    def _was_cut_short(self, is_cut: bool) -> bool:
        """Whether one of the caller's stops ended the output before its grammar or a tool call was complete."""
        request = self._request
        is_callers = is_cut or request.tokens[-1] in (request.params.stop_token_ids or ())
        if not is_callers or self.whole.calls:
            return False
        if self._reader is not None and self._reader.lacks_call:
            return True
        return self._grammar is not None and not self._grammar.is_completed_by(self._text)

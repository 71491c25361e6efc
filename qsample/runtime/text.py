"""A request's output as text: piece by piece, cut at stop strings, and never half a character."""

from qsample.runtime.request import Request
from qsample.runtime.tokenizer import Tokenizer

INCOMPLETE = "\ufffd"


class Text:
    """Call `advance` after each token, or only once the request has finished: the text is the same."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.tokenizer, self.request = tokenizer, request
        self.stops = tuple(request.params.stop or ())
        self.text = ""  # settled: no later token can change it
        continues = any(token not in tokenizer.special_ids for token in request.tokens[: request.prompt_length])
        self._context = tokenizer.lead_in if continues else []  # settled tokens, decoded again for their effect
        self._read = request.prompt_length
        self._searched = 0
        self._released = 0

    def advance(self) -> str:
        """The text that is newly safe to show. Finishes the request if a stop string has appeared."""
        request = self.request
        fresh = request.tokens[self._read :]
        if request.finish_reason == "stop" and fresh and fresh[-1] in request.stop_ids:
            fresh.pop()
        addition = self.tokenizer.decode(self._context + fresh)[len(self.tokenizer.decode(self._context)) :]

        if (cut := self._find_stop(self.text + addition.rstrip(INCOMPLETE))) is not None:
            self.text, request.finish_reason = (self.text + addition)[:cut], "stop"
        elif request.finish_reason or self._is_settled(fresh, addition):
            self.text += addition
            self._context, self._read = fresh, len(request.tokens)

        end = len(self.text) if request.finish_reason else len(self.text) - self._possible_stop()
        piece, self._released = self.text[self._released : end], max(self._released, end)
        return piece

    def _is_settled(self, fresh: list[int], addition: str) -> bool:
        if not addition or addition.endswith(INCOMPLETE):
            return False
        # A run of byte tokens is decoded as a whole, and one bad byte later spoils all of it.
        return fresh[-1] not in self.tokenizer.special_ids and not self.tokenizer.is_byte(fresh[-1])

    def _find_stop(self, text: str) -> int | None:
        """Where the earliest stop string that ends in new text begins. Those within `min_tokens` do not count."""
        searched, self._searched = self._searched, max(self._searched, len(text))
        if self.request.generated < (self.request.params.min_tokens or 0):
            return None
        found = (text.find(stop, max(0, searched - len(stop) + 1)) for stop in self.stops)
        return min((at for at in found if at >= 0), default=None)

    def _possible_stop(self) -> int:
        """The length of the longest end of the text that a stop string begins with."""
        held = self.text[self._released :]
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self.stops))
        return len(held) - next(starts, len(held))

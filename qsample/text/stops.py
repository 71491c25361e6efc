"""Find stop strings in an output that grows. A special token adds nothing to its text, but its name can stop it."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class _View(NamedTuple):
    """The end of an output."""

    text: str
    places: Sequence[int]  # of each character, in the output's text
    searched: int  # characters


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._longest = max(map(len, strings))
        self._searched = 0
        self._names: deque[tuple[int, str]] = deque(maxlen=self._longest)  # the latest special tokens, by place

    def find(self, text: str, name: str = "") -> int | None:
        """Where the earliest stop string begins that ends in what is new: more `text`, or a special token's `name`."""
        views = self._views(text, name)
        self._searched = max(self._searched, len(text))
        if name:
            self._names.append((len(text), name))
        found = (
            view.places[at]
            for view in views
            for string in self._strings
            if (at := view.text.find(string, max(0, view.searched - len(string) + 1))) >= 0
        )
        return min(found, default=None)

    def safe_length(self, text: str, least: int) -> int:
        """How much of `text` no stop string can come to cut off. That is known of the first `least` characters."""
        starts = (
            place
            for view in self._views(text)
            for at, place in enumerate(view.places)
            if place >= least and any(string.startswith(view.text[at:]) for string in self._strings)
        )
        return min(starts, default=len(text))

    def _views(self, text: str, name: str = "") -> list[_View]:
        """Without the special tokens, and with their names if there are any."""
        searched = min(self._searched, len(text))
        start = max(0, searched - self._longest)
        plain = _View(text[start:], range(start, len(text)), searched - start)
        earlier = [(place, each) for place, each in self._names if start <= place <= len(text)]
        if not earlier and not name:
            return [plain]
        shown, places, done = "", [], start
        for place, each in [*earlier, (len(text), name)]:
            shown += text[done:place] + each
            places += [*range(done, place), *[place] * len(each)]
            done = place
        return [plain, _View(shown, places, plain.searched + sum(len(each) for _, each in earlier))]

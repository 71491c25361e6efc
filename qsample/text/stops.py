"""Find stop strings in an output that grows. A special token adds nothing to its text, but its name can stop it."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class _View(NamedTuple):
    """The end of an output's text, with or without the names of its special tokens."""

    text: str
    places: Sequence[int]  # each character's offset in the output's text
    searched: int  # how many of the characters have been searched already


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._longest = max(map(len, strings))
        self._searched = 0
        self._names: deque[tuple[int, str]] = deque(maxlen=self._longest)  # (offset, name) of recent special tokens

    def find(self, text: str, name: str = "") -> int | None:
        """Return the offset of the first stop string that the new end of `text`, or a token's `name`, completes."""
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
        """Return how much of `text` no later stop string can cut off. The first `least` characters are safe."""
        starts = (
            place
            for view in self._views(text)
            for at, place in enumerate(view.places)
            if place >= least and any(string.startswith(view.text[at:]) for string in self._strings)
        )
        return min(starts, default=len(text))

    def _views(self, text: str, name: str = "") -> list[_View]:
        """Return the end of the output without special tokens and, if it has any, again with their names."""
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

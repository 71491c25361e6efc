"""Which tokens each slot's cache holds, so that a prompt which begins with them need not compute them again."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from qsample.runtime.request import Request

MIN_REUSED = 16  # tokens: fewer are not worth a copy
MIN_RESCUED = 64  # tokens that a slot is about to lose before they are worth moving to a free one


class Match(NamedTuple):
    slot: int
    length: int


def common_length(a: Sequence[int], b: Sequence[int], limit: int) -> int:
    """How many of their first `limit` tokens two sequences share."""
    return bisect_left(range(1, min(limit, len(a), len(b)) + 1), True, key=lambda length: a[:length] != b[:length])


class Prefixes:
    """A slot holds the tokens that its last request was fed, and goes on holding them when that request has ended."""

    def __init__(self, slots: int, enabled: bool) -> None:
        self.holders: list[Request | None] = [None] * slots
        self.enabled = enabled

    def move(self, source: int, target: int) -> None:
        self.holders[target], self.holders[source] = self.holders[source], None

    def best(self, request: Request, near: int) -> Match:
        """The slot that holds most of the prompt, `near` if it can be. The last token is always left to be fed."""
        matches = (Match(slot, min(shared, holder.fed)) for slot, holder, shared in self._alike(request))
        found = max(matches, key=lambda match: (match.length, match.slot == near), default=Match(near, 0))
        return found if found.length >= MIN_REUSED else Match(near, 0)

    def leader(self, request: Request) -> Request | None:
        """A running request that is about to compute much more of this prompt than `request` has."""
        for _, holder, shared in self._alike(request):
            if holder.in_prompt and holder.leader is None and shared >= request.fed + MIN_REUSED:
                return holder
        return None

    def shelter(self, slot: int, successor: Request, free: range) -> int | None:
        """One of the `free` slots for what `slot` holds before `successor` takes it, if that is worth keeping."""
        holder = self.holders[slot]
        if holder is None or not (free and self.enabled):
            return None
        if holder.fed - common_length(holder.tokens, successor.tokens, holder.fed) < MIN_RESCUED:
            return None
        oldest = min(reversed(free), key=self._age)  # the highest slots are the last to be needed
        return oldest if self._age(oldest) < holder.arrival else None

    def _age(self, slot: int) -> int:
        holder = self.holders[slot]
        return -1 if holder is None else holder.arrival

    def _alike(self, request: Request) -> list[tuple[int, Request, int]]:
        """Each slot whose tokens begin as the prompt does, its holder, and how many they share."""
        if request.prompt_length <= MIN_REUSED or not self.enabled:
            return []
        head, limit = request.tokens[:MIN_REUSED], request.prompt_length - 1
        return [
            (slot, holder, common_length(holder.tokens, request.tokens, limit))
            for slot, holder in enumerate(self.holders)
            if holder is not None and holder is not request and holder.tokens[:MIN_REUSED] == head
        ]

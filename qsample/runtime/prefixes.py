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
        found, tokens, limit = Match(near, 0), request.tokens, request.prompt_length - 1
        if not self.enabled or limit < MIN_REUSED:
            return found
        for slot in (near, *range(len(self.holders))):
            if (holder := self.holders[slot]) is None or holder is request:
                continue
            # One token rules out most slots, even when every prompt begins alike.
            at, most = max(found.length, MIN_REUSED - 1), min(holder.fed, len(holder.tokens), limit)
            if (
                at < most
                and holder.tokens[at] == tokens[at]
                and (length := common_length(holder.tokens, tokens, most)) > at
            ):
                found = Match(slot, length)
        return found

    def leader(self, request: Request) -> Request | None:
        """A running request that is about to compute much more of this prompt than `request` has."""
        if not self.enabled or (length := request.fed + MIN_REUSED) >= request.prompt_length:
            return None
        head = request.tokens[:length]
        others = (each for each in self.holders if each and each.in_prompt and each is not request and not each.leader)
        return next((each for each in others if each.tokens[:length] == head), None)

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

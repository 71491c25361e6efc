"""Which request has which slot, and whose prompt is read next. No arrays here.

This is what all back ends share. `RowScheduler` and `FlatScheduler` each lay the runs out for their own kind.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from qsample.runtime.callers import Caller
from qsample.runtime.request import Request
from qsample.runtime.waiting import Waiting

SHORT = 256  # a prompt with this many tokens left or fewer is short


class Run(NamedTuple):
    rows: Sequence[int]  # the slots
    counts: list[int]  # tokens that each row brings; 0 for an idle one


class Change(NamedTuple):
    slot: int
    request: Request
    moved_from: int | None  # None for a newly admitted request
    evicted: Request | None = None  # the unfinished request that had the slot


class Scheduler(ABC):
    def __init__(self, slots: int, max_chunk: int) -> None:
        self.capacity, self.max_chunk = slots, max_chunk
        self.waiting = Waiting()
        self.live: dict[int, Request] = {}  # by slot
        self._oldest_is_next = False

    @abstractmethod
    def runs(self) -> Iterable[Run]:
        """The runs of one step. Start each before taking the next."""

    def slot_of(self, request: Request) -> int:
        return next(slot for slot, each in self.live.items() if each is request)

    def _held(self) -> Counter[Caller]:
        return Counter(request.caller for request in self.live.values() if not request.finish_reason)

    def _make_room(self, held: Counter[Caller]) -> Iterator[Change]:
        """Give each caller who has no slot one from a caller who has several, so that nobody waits for long outputs."""
        for request in self.waiting.left_out(held) if max(held.values(), default=0) > 1 else ():
            if (slot := self._slot_to_give_up(held, request)) is not None:
                evicted, self.live[slot] = self.live[slot], self.waiting.take_from(request.caller)
                self.waiting.put_back(evicted)
                held.update({request.caller: 1, evicted.caller: -1})
                yield Change(slot, request, None, evicted)

    def _slot_to_give_up(self, held: Counter[Caller], newcomer: Request) -> int | None:
        """The slot to evict: among those of the caller who has most, the one with the least to compute again.

        So a caller keeps its request that is furthest on, and always advances.
        """
        slots = [
            slot
            for slot, request in self.live.items()
            if held[request.caller] > 1 and not request.in_flight and not self._is_spared(request, newcomer)
        ]
        return max(slots, key=lambda slot: (held[self.live[slot].caller], -self.live[slot].fed), default=None)

    def _is_spared(self, request: Request, newcomer: Request) -> bool:
        """Whether `request` is a beam that has gained no token since its last eviction, and so must keep its slot.

        A search stalls while it lacks a beam, so evicting that beam again and again would starve it.
        The exception is a search that is waiting anyway, for a request that may run longer than the newcomer can.
        """
        if not request.is_beam or len(request.tokens) > request.evicted_at:
            return False
        longest = max((other.room for other in self.live.values() if not other.is_beam), default=0)
        return not (newcomer.room < longest and self.waiting.has_sibling_beam(request))

    def _short(self, slots: Iterable[int]) -> list[int]:
        """Those of `slots` that have a short prompt to read, in order of arrival."""
        short = (slot for slot in slots if 1 < self.live[slot].pending <= SHORT)
        return sorted(short, key=lambda slot: self.live[slot].arrival)

    def _next_long(self, slots: Iterable[int]) -> int | None:
        """The next long prompt's slot: by turns, the one that has waited longest and the one nearest its end."""
        long = {slot: self.live[slot] for slot in slots if self.live[slot].pending > SHORT}
        self._oldest_is_next = not self._oldest_is_next
        rank = attrgetter("arrival" if self._oldest_is_next else "pending")
        return min(long, key=lambda slot: rank(long[slot]), default=None)

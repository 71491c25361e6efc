"""Which request has which slot, and what each run of the graph does. No arrays here."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from qsample.runtime.callers import Caller
from qsample.runtime.request import Request
from qsample.runtime.waiting import Waiting

PREFILL_BUDGET = 512  # the most prompt tokens in one run, and the most tokens of short prompts in one step
SHORT = 256  # a prompt with this many tokens left or fewer is short; the long ones share this many a step
MAX_PADDING = 0.15  # the largest share of padding in a prefill run of several slots


class Run(NamedTuple):
    rows: range
    counts: list[int]  # tokens that each row brings; 0 for an idle one


class Change(NamedTuple):
    slot: int
    request: Request
    moved_from: int | None  # None for a newly admitted request
    evicted: Request | None = None  # the unfinished request that had the slot


class Scheduler:
    """Keeps the live requests in the lowest slots, so that a run is always a contiguous range of the state buffers."""

    def __init__(self, slots: int, max_chunk: int, groups: int = 1) -> None:
        """`groups` is the number of runs that the live slots are divided among when they decode."""
        self.capacity, self.max_chunk, self.groups = slots, max_chunk, groups
        self.waiting = Waiting()
        self.live: list[Request] = []  # by slot
        self._long_are_due = False  # the long prompts sat out the last step
        self._oldest_is_next = False

    def refill(self) -> Iterator[Change]:
        """Give each finished request's slot to a waiting one, or else to the last live one."""
        slot, held = 0, self._held() if self.waiting else Counter()
        while slot < self.capacity:
            if slot < len(self.live) and not self.live[slot].finish_reason:
                slot += 1
            elif self.waiting:
                request = self.waiting.take(held)
                if not request.finish_reason:
                    self.live[slot : slot + 1] = [request]
                    held[request.caller] += 1
                    yield Change(slot, request, None)
            elif slot >= len(self.live):
                return
            else:
                request = self.live.pop()
                if not request.finish_reason:
                    self.live[slot] = request
                    yield Change(slot, request, len(self.live))
        yield from self._make_room(held)

    def _held(self) -> Counter[Caller]:
        return Counter(request.caller for request in self.live if not request.finish_reason)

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
            for slot, request in enumerate(self.live)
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
        longest = max((other.room for other in self.live if not other.is_beam), default=0)
        return not (newcomer.room < longest and self.waiting.has_sibling_beam(request))

    def spare_slots(self) -> range:
        """The free slots that no waiting request is about to take."""
        return range(len(self.live) + len(self.waiting), self.capacity)

    def runs(self) -> Iterator[Run]:
        """The runs of one step: some prefill, then a token for each ready slot. Start each before taking the next."""
        has_short = any(0 < request.pending <= SHORT and not request.generated for request in self.live)
        has_long = any(request.pending > SHORT for request in self.live)
        # A short prompt waits for no more than the chunk in progress, and long ones for no more than a step.
        self._long_are_due = has_short and has_long and not self._long_are_due
        if self._long_are_due or not has_long:
            yield from self._prefill(PREFILL_BUDGET, PREFILL_BUDGET, self._next_short)
        else:
            yield from self._prefill(SHORT, SHORT, self._next_short)
            yield from self._prefill(SHORT, SHORT if has_short else PREFILL_BUDGET, self._next_long)
        for start, stop in pairwise(len(self.live) * group // self.groups for group in range(self.groups + 1)):
            if ready := [slot for slot in range(start, stop) if self.live[slot].pending == 1]:
                rows = range(ready[0], ready[-1] + 1)
                yield Run(rows, [int(self.live[slot].pending == 1) for slot in rows])

    def _prefill(self, budget: int, room: int, choose: Callable[[], int | None]) -> Iterator[Run]:
        """Yield prefill runs until `budget` tokens are read. Slots share a run only within `room` tokens."""
        while budget > 0 and (slot := choose()) is not None:
            run = self._run_from(slot, min(room, PREFILL_BUDGET // self.groups**2))  # stages overlap only between runs
            budget, room = budget - sum(run.counts), room - sum(run.counts)
            yield run

    def _next_short(self) -> int | None:
        short = [slot for slot, request in enumerate(self.live) if 1 < request.pending <= SHORT]
        return min(short, key=lambda slot: self.live[slot].arrival, default=None)

    def _next_long(self) -> int | None:
        """The next long prompt's slot: by turns, the one that has waited longest and the one nearest its end."""
        long = {slot: request for slot, request in enumerate(self.live) if request.pending > SHORT}
        self._oldest_is_next = not self._oldest_is_next
        rank = attrgetter("arrival" if self._oldest_is_next else "pending")
        return min(long, key=lambda slot: rank(long[slot]), default=None)

    def _run_from(self, first: int, budget: int) -> Run:
        """A run of one chunk of the prompt in slot `first`, shared with the next slots if that adds little padding."""
        counts = [min(self.live[first].pending, self.max_chunk)]
        for request in self.live[first + 1 :]:
            wider = [*counts, min(request.pending, self.max_chunk)]
            padded = len(wider) * max(wider)
            if request.pending < 2 or padded > budget or sum(wider) < (1 - MAX_PADDING) * padded:
                break
            counts = wider
        return Run(range(first, first + len(counts)), counts)

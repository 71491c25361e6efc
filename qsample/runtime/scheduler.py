"""Which request sits in which slot, and what each run of the graph does. No arrays here."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from qsample.runtime.request import Request

PREFILL_BUDGET = 512  # prompt tokens in one step, which bounds how long running requests wait for their next token
MAX_PADDING = 0.15  # of a prefill run that is shared by several slots


class Run(NamedTuple):
    rows: range
    counts: list[int]  # tokens that each row brings; 0 for an idle one


class Change(NamedTuple):
    slot: int
    request: Request
    moved_from: int | None  # None for a newly admitted request


class Scheduler:
    """Keeps the live requests in the lowest slots, so that a run is always a contiguous range of the state buffers."""

    def __init__(self, slots: int, max_chunk: int) -> None:
        self.capacity, self.max_chunk = slots, max_chunk
        self.waiting: deque[Request] = deque()
        self.live: list[Request] = []  # by slot

    def refill(self) -> Iterator[Change]:
        """Give each finished request's slot to a waiting one, or else to the last live one."""
        slot = 0
        while slot < self.capacity:
            if slot < len(self.live) and not self.live[slot].finish_reason:
                slot += 1
            elif self.waiting:
                if not (request := self.waiting.popleft()).finish_reason:
                    self.live[slot : slot + 1] = [request]
                    yield Change(slot, request, None)
            elif slot >= len(self.live):
                return
            elif not (request := self.live.pop()).finish_reason:
                self.live[slot] = request
                yield Change(slot, request, len(self.live))

    def unwanted(self) -> range:
        """The free slots that no waiting request is about to take."""
        return range(len(self.live) + len(self.waiting), self.capacity)

    def runs(self) -> Iterator[Run]:
        """One step: some prefill, then a token for every slot that is ready. Record each run before taking the next."""
        budget = PREFILL_BUDGET
        while budget > 0 and (run := self._prefill(budget)):
            budget -= sum(run.counts)
            yield run
        ready = [slot for slot, request in enumerate(self.live) if request.pending == 1]
        if ready:
            rows = range(ready[0], ready[-1] + 1)
            yield Run(rows, [int(self.live[slot].pending == 1) for slot in rows])

    def _prefill(self, budget: int) -> Run | None:
        """A chunk of the prompt that has waited longest, shared with the next slots if that wastes little."""
        behind = [slot for slot, request in enumerate(self.live) if request.pending > 1]
        if not behind:
            return None
        first = min(behind, key=lambda slot: self.live[slot].arrival)
        counts = [min(self.live[first].pending, self.max_chunk)]
        for request in self.live[first + 1 :]:
            wider = [*counts, min(request.pending, self.max_chunk)]
            padded = len(wider) * max(wider)
            if request.pending < 2 or padded > budget or sum(wider) < (1 - MAX_PADDING) * padded:
                break
            counts = wider
        return Run(range(first, first + len(counts)), counts)

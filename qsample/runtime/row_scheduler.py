"""The schedule of a back end whose graph runs a range of slots, each padded to the same number of tokens."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from qsample.runtime.scheduler import SHORT, Change, Run, Scheduler

PREFILL_BUDGET = 512  # the most prompt tokens in one run, and the most tokens of short prompts in one step
MAX_PADDING = 0.15  # the largest share of padding in a prefill run of several slots


class RowScheduler(Scheduler):
    """Keeps the live requests in the lowest slots, so that a run is always a contiguous range of the state buffers."""

    def __init__(self, slots: int, max_chunk: int, groups: int = 1) -> None:
        """`groups` is the number of runs that the live slots are divided among when they decode."""
        super().__init__(slots, max_chunk)
        self.groups = groups
        self._long_are_due = False  # the long prompts sat out the last step

    def refill(self) -> Iterator[Change]:
        """Give each finished request's slot to a waiting one, or else to the last live one."""
        slot, held = 0, self._held() if self.waiting else Counter()
        while slot < self.capacity:
            if slot < len(self.live) and not self.live[slot].finish_reason:
                slot += 1
            elif self.waiting:
                request = self.waiting.take(held)
                if not request.finish_reason:
                    self.live[slot] = request
                    held[request.caller] += 1
                    yield Change(slot, request, None)
            elif slot >= len(self.live):
                return
            else:
                request = self.live.pop(len(self.live) - 1)
                if not request.finish_reason:
                    self.live[slot] = request
                    yield Change(slot, request, len(self.live))
        yield from self._make_room(held)

    def spare_slots(self) -> range:
        """The free slots that no waiting request is about to take."""
        return range(len(self.live) + len(self.waiting), self.capacity)

    def runs(self) -> Iterator[Run]:
        """The runs of one step: some prefill, then a token for each ready slot. Start each before taking the next."""
        has_short = any(0 < request.pending <= SHORT and not request.generated for request in self.live.values())
        has_long = any(request.pending > SHORT for request in self.live.values())

        def next_short() -> int | None:
            return next(iter(self._short(self.live)), None)

        # A short prompt waits for no more than the chunk in progress, and long ones for no more than a step.
        self._long_are_due = has_short and has_long and not self._long_are_due
        if self._long_are_due or not has_long:
            yield from self._prefill(PREFILL_BUDGET, PREFILL_BUDGET, next_short)
        else:
            yield from self._prefill(SHORT, SHORT, next_short)
            yield from self._prefill(SHORT, SHORT if has_short else PREFILL_BUDGET, lambda: self._next_long(self.live))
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

    def _run_from(self, first: int, budget: int) -> Run:
        """A run of one chunk of the prompt in slot `first`, shared with the next slots if that adds little padding."""
        counts = [self.live[first].chunk(self.max_chunk)]
        for request in map(self.live.__getitem__, range(first + 1, len(self.live))):
            wider = [*counts, request.chunk(self.max_chunk)]
            padded = len(wider) * max(wider)
            if request.pending < 2 or padded > budget or sum(wider) < (1 - MAX_PADDING) * padded:
                break
            counts = wider
        return Run(range(first, first + len(counts)), counts)

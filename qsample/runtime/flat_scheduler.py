"""The schedule of a paged back end. A step is one run: a token for each slot that decodes, and one chunk of prompts."""

from collections.abc import Callable, Iterator

from qsample.runtime.request import Request
from qsample.runtime.scheduler import SHORT, Change, Run, Scheduler
from qsample.signature import MAX_CHUNK


class FlatScheduler(Scheduler):
    """A request stays in the slot that it is given. `live` is in order of admission, so the youngest is last."""

    def __init__(self, slots: int) -> None:
        super().__init__(slots, MAX_CHUNK)
        self.ready: list[int] = []  # the slots that have tokens to feed, and the pages for them
        self._long_sat_out = False  # short prompts took most of the last chunk, though a long one was ready
        self._passed_over: int | None = None  # the slot of a long prompt whose next image did not fit in the last chunk

    def remove_finished(self) -> list[int]:
        finished = [slot for slot, request in self.live.items() if request.finish_reason]
        for slot in finished:
            del self.live[slot]
        return finished

    def refill(self, choose_slot: Callable[[Request], int]) -> Iterator[Change]:
        """Give the free slots to waiting requests. `choose_slot` says which of them a request gets."""
        held = self._held()
        while self.waiting and len(self.live) < self.capacity:
            request = self.waiting.take(held)
            if not request.finish_reason:
                slot = choose_slot(request)
                self.live[slot] = request
                held[request.caller] += 1
                yield Change(slot, request, None)
        for change in self._make_room(held):
            self.live[change.slot] = self.live.pop(change.slot)
            yield change

    def has_newcomer(self) -> bool:
        """Whether `refill` might give a waiting request a slot, though none has finished."""
        if not self.waiting or len(self.live) < self.capacity:
            return bool(self.waiting)
        held = self._held()
        return max(held.values(), default=0) > 1 and bool(self.waiting.left_out(held))

    def runs(self) -> list[Run]:
        counts = {slot: 1 for slot in self.ready if self.live[slot].pending == 1}
        if len(counts) < len(self.ready):
            counts |= self._share_chunk()
        return [Run(list(counts), list(counts.values()))] if counts else []

    def _share_chunk(self) -> dict[int, int]:
        """Short prompts go first, and a long one gets the rest. If that was little, it has the next chunk to itself."""
        short = [] if self._long_sat_out else self._short(self.ready)
        counts = self._fill(short, self.max_chunk)
        room = self.max_chunk - sum(counts.values())
        has_long = any(self.live[slot].pending > SHORT for slot in self.ready)
        due, self._passed_over = [slot for slot in self.ready if slot == self._passed_over], None
        long = self._next_long(due or self.ready) if has_long and room else None
        if long is not None:
            counts |= self._fill([long], room)
            self._passed_over = None if long in counts else long
        self._long_sat_out = has_long and (2 * room < self.max_chunk or self._passed_over is not None)
        return counts or self._fill(self._short(self.ready), self.max_chunk)

    def _fill(self, slots: list[int], room: int) -> dict[int, int]:
        counts = {}
        for slot in slots:
            if count := self.live[slot].chunk(room):
                counts[slot], room = count, room - count
        return counts

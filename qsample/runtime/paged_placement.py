"""Slots and pages for a `FlatScheduler`'s requests: who gets them, and who gives them up when the pool runs dry."""

from collections.abc import Sequence

from qsample.backends.pages import MORE_MEMORY
from qsample.backends.state import PagedBackend
from qsample.errors import QsampleError
from qsample.runtime.batch import Batch
from qsample.runtime.flat_scheduler import FlatScheduler
from qsample.runtime.placement import Notify, Placement
from qsample.runtime.prefixes import MIN_OFFLOADED, Match
from qsample.runtime.request import Request

KEPT_SHARE = 0.25  # of the pool, for the caches of finished requests. The latest one may take more


class PagedPlacement(Placement):
    scheduler: FlatScheduler

    def __init__(self, batch: Batch, scheduler: FlatScheduler, prefix_cache: bool, drafts: int) -> None:
        """`drafts` is the most that a request may bring to a step."""
        super().__init__(batch, scheduler.capacity, prefix_cache)
        assert isinstance(batch.backend, PagedBackend)
        self.scheduler, self._pool, self._drafts = scheduler, batch.backend.pool, drafts
        self.longest = self._pool.longest
        self._empty = list(reversed(range(scheduler.capacity)))  # the free slots that have no cache
        self._kept: dict[int, int] = {}  # the other free slots, oldest first, and the bytes of each one's cache
        self._preempted: set[Request] = set()  # those that have lost their pages, and have yet to try again

    def refill(self, notify: Notify) -> None:
        self.retire()
        for slot, request, _, evicted in self.scheduler.refill(self._free_slot_for) if self.scheduler.waiting else ():
            if evicted is not None:
                self._evict(slot, evicted)
            match = self._best(request, slot)
            if not (match.length and match.slot == slot):
                self.batch.backend.clear(slot)
            self._seat(slot, request, match)
        self.catch_up()
        self._resume()
        self.scheduler.ready = self._provide(notify)

    def retire(self) -> None:
        for slot in self.scheduler.remove_finished():
            holder = self.prefixes.holder(slot)
            if holder is None or not holder.fed:
                self._make_empty(slot)
                continue
            self._pool.release(slot, keep=holder.fed)
            self._kept[slot] = self._pool.held_by(slot)
            while len(self._kept) > 1 and sum(self._kept.values()) > KEPT_SHARE * self._pool.budget:
                self._make_empty(next(iter(self._kept)))

    def can_run_ahead(self, rows: Sequence[int]) -> bool:
        """If so, the slots have the pages for it."""
        if len(rows) < len(self.scheduler.live) or self.scheduler.has_newcomer():
            return False
        for slot, request in self.scheduler.live.items():
            position = request.fed + request.in_flight  # of the token that the step in flight will draw
            draws = position == len(request.tokens) and position + 1 < min(request.max_length, self.longest + 1)
            if not draws or request.finish_reason or request.constraints is not None or request.is_beam:
                return False
            if request.long_breakers:
                return False
            if not self._pool.reserve(slot, position, position + 1):
                return False
        return True

    def forget(self) -> None:
        super().forget()
        self.retire()
        for slot in list(self._kept):
            self._make_empty(slot)

    def _make_empty(self, slot: int) -> None:
        self.discard(slot)
        self._kept.pop(slot, None)
        self._empty.append(slot)

    def _best(self, request: Request, near: int) -> Match:
        return Match(near, 0) if request.paused else self.prefixes.best(request, near)

    def _free_slot_for(self, request: Request) -> int:
        """The slot whose cache the request goes on from, or else the one whose cache is the least loss.

        Whether a cache is kept can be seen later, so the choice must not depend on the tokens of another scope.
        """
        holders = {slot: holder for slot in self._kept if (holder := self.prefixes.holder(slot))}
        match = self._best(request, next(iter(holders), 0)) if holders else Match(0, 0)
        own = holders.get(match.slot) if match.length else None
        if own and own.caller.scope == request.caller.scope and own.fed - match.length < MIN_OFFLOADED:
            slot = match.slot
        elif (slot := next((slot for slot, holder in holders.items() if holder.fed < MIN_OFFLOADED), -1)) < 0:
            slot = self._empty.pop() if self._empty else next(iter(self._kept))
        self._kept.pop(slot, None)
        return slot

    def _resume(self) -> None:
        """Let the oldest request that has lost its pages try again, from whatever others still hold of its tokens.

        This must come before any page is reserved, since a page that is shared can no longer be written.
        """
        if self._preempted:
            self._preempted.intersection_update(self.scheduler.live.values())
            for slot, request in self.scheduler.live.items():
                if request in self._preempted and request.pending:
                    self._preempted.remove(request)
                    self._reuse(slot, request, self.prefixes.best(request, slot))
                    return

    def _provide(self, notify: Notify) -> list[int]:
        """Reserve pages for the requests that can run, oldest first. Once one has to wait, so do the younger ones."""
        ready: list[int] = []
        for slot, request in self.scheduler.live.items():
            if not request.pending or request in self._preempted:
                continue
            if len(request.tokens) > self.longest:
                message = f"the cache has room for {self.longest} tokens of one request. {MORE_MEMORY}"
                request.fail(QsampleError(message, code="cache_full"))
                if not request.is_beam:
                    notify(request)
                continue
            end = min(request.fed + min(request.pending, self.scheduler.max_chunk) + self._drafts, self.longest)
            while not self._pool.reserve(slot, request.fed, end, len(request.tokens)):
                if not self._free_some(slot, is_oldest=not ready):
                    return ready
            ready.append(slot)
        return ready

    def _free_some(self, needy: int, is_oldest: bool) -> bool:
        """Drop the oldest kept cache, or else take the pages of the youngest request that is younger than `needy`.

        The oldest request that can run may take anyone's. At last it gives up its own, which may include some that it
        shared in part. From an empty pool it fits, so there is always progress.
        """
        if self._kept:
            self._make_empty(next(iter(self._kept)))
            return True
        for slot, request in reversed(self.scheduler.live.items()):
            if slot == needy and not is_oldest:
                break
            if slot != needy and self._pool.held_by(slot):
                self._preempt(slot, request)
                return True
        if is_oldest:
            self._preempt(needy, self.scheduler.live[needy])
        return False

    def _preempt(self, slot: int, request: Request) -> None:
        request.lose_cache()
        self.batch.restart(slot)
        self._preempted.add(request)

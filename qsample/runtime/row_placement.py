"""Carry out a `RowScheduler`'s changes of slot, moving the caches that are worth keeping out of the way."""

from qsample.runtime.batch import Batch
from qsample.runtime.placement import Notify, Placement
from qsample.runtime.prefixes import Match
from qsample.runtime.request import Request
from qsample.runtime.row_scheduler import RowScheduler


class RowPlacement(Placement):
    scheduler: RowScheduler

    def __init__(self, batch: Batch, scheduler: RowScheduler, prefix_cache: bool) -> None:
        super().__init__(batch, scheduler.capacity, prefix_cache)
        self.scheduler = scheduler

    def refill(self, notify: Notify) -> None:
        for slot, request, moved_from, evicted in self.scheduler.refill():
            if evicted is not None:
                self._evict(slot, evicted)
            if moved_from is None:
                match = Match(slot, 0) if request.paused else self.prefixes.best(request, slot)
                self._offload(slot, request, in_use=match.slot)
                self._seat(slot, request, match)
            else:
                self._offload(slot, request, in_use=moved_from)
                self._move(moved_from, slot)
        self.catch_up()

    def _offload(self, slot: int, successor: Request, in_use: int) -> None:
        """Move the prefix that `slot` holds to a spare slot, other than `in_use`, if it is worth keeping."""
        target = self.prefixes.offload_target(slot, successor, self.scheduler.spare_slots())
        if target is not None and target != in_use:
            self._move(slot, target)

    def _move(self, source: int, target: int) -> None:
        self.batch.move(source, target)
        self.prefixes.move(source, target)

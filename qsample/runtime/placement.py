"""Carry out the scheduler's changes of slot, reusing and keeping what the slots' caches hold."""

from qsample.runtime.batch import Batch
from qsample.runtime.prefixes import Match, Prefixes
from qsample.runtime.request import Request
from qsample.runtime.scheduler import Scheduler


class Placement:
    def __init__(self, batch: Batch, scheduler: Scheduler, prefix_cache: bool) -> None:
        self.batch, self.scheduler = batch, scheduler
        self.prefixes = Prefixes(scheduler.capacity, prefix_cache)
        self._following: list[Request] = []

    def refill(self) -> None:
        for slot, request, moved_from in self.scheduler.refill():
            if moved_from is None:
                self._admit(slot, request)
            else:
                self._rescue(slot, request, spared=moved_from)
                self._move(moved_from, slot)
        self.catch_up()

    def catch_up(self) -> None:
        """Give each request that waited for another's prompt what the two share."""
        if not self._following:
            return
        for request in self._following:
            if request.finish_reason:
                request.leader = None
            elif request.leader is not None and not request.leader.in_prompt:
                slot, request.leader = self.scheduler.live.index(request), None
                self._reuse(slot, request, self.prefixes.best(request, slot))
        self._following = [request for request in self._following if request.leader is not None]

    def discard(self, slot: int) -> None:
        """After its request failed."""
        self.batch.backend.clear(slot)
        self.prefixes.holders[slot] = None

    def forget(self) -> None:
        """After a failure of the back end itself, nothing is known about what any slot holds."""
        self.prefixes.holders[:] = [None] * self.scheduler.capacity

    def _admit(self, slot: int, request: Request) -> None:
        match = Match(slot, 0) if request.paused else self.prefixes.best(request, slot)
        self._rescue(slot, request, spared=match.slot)
        self.batch.admit(slot, request)
        self._reuse(slot, request, match)
        request.leader = None if request.paused else self.prefixes.leader(request)
        if request.leader is not None:
            self._following.append(request)

    def _reuse(self, slot: int, request: Request, match: Match) -> None:
        if match.length > request.fed:
            if match.slot != slot:
                self.batch.backend.copy(match.slot, slot, match.length)
            self.batch.rewind(slot, request.tokens[: match.length])
            request.fed = match.length
        self.prefixes.holders[slot] = request

    def _rescue(self, slot: int, successor: Request, spared: int) -> None:
        shelter = self.prefixes.shelter(slot, successor, self.scheduler.unwanted())
        if shelter is not None and shelter != spared:
            self._move(slot, shelter)

    def _move(self, source: int, target: int) -> None:
        self.batch.move(source, target)
        self.prefixes.move(source, target)

"""Carry out the scheduler's changes of slot, reusing and keeping what the slots' caches hold."""

from qsample.runtime.batch import Batch
from qsample.runtime.prefixes import Match, Prefixes
from qsample.runtime.request import Request, Score
from qsample.runtime.scheduler import Scheduler


class Placement:
    def __init__(self, batch: Batch, scheduler: Scheduler, prefix_cache: bool) -> None:
        self.batch, self.scheduler = batch, scheduler
        self.prefixes = Prefixes(scheduler.capacity, prefix_cache, batch.backend.layout)
        self._following: list[Request] = []

    def refill(self) -> None:
        for slot, request, moved_from, evicted in self.scheduler.refill():
            if evicted is not None:
                self._evict(slot, evicted)
            if moved_from is None:
                self._admit(slot, request)
            else:
                self._offload(slot, request, in_use=moved_from)
                self._move(moved_from, slot)
        self.catch_up()

    def catch_up(self) -> None:
        """Copy the shared prefix to each request whose leader has now finished reading its prompt."""
        if not self._following:
            return
        for request in self._following:
            if request.finish_reason:
                request.leader = None
            elif request.leader is not None and not request.leader.in_prompt:
                request.leader = None
                slot = self.scheduler.live.index(request)
                self._reuse(slot, request, self.prefixes.best(request, slot))
        self._following = [request for request in self._following if request.leader is not None]

    def discard(self, slot: int) -> None:
        """Clear a slot whose cache may hold NaN: its request failed, or was dropped before any logits were seen."""
        self.batch.backend.clear(slot)
        self.prefixes.hold(slot, None)

    def _evict(self, slot: int, request: Request) -> None:
        if request.in_prompt and request.fed:
            self.discard(slot)
        else:
            self.prefixes.hold(slot, None)
        request.evict()
        for follower in self._following:
            if follower.leader is request:
                follower.leader = None

    def _admit(self, slot: int, request: Request) -> None:
        match = Match(slot, 0) if request.paused else self.prefixes.best(request, slot)
        self._offload(slot, request, in_use=match.slot)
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
            assert match.holder is not None
            request.fed, request.inherited = match.length, match.holder.reach
            if not request.generated:
                request.reused = match.length
            if request.lacks_scores:
                count, scores = request.params.prompt_logprobs, match.holder.scores[: match.length]
                request.scores = [Score(logprob, dict(list(top.items())[:count])) for logprob, top in scores]
        self.prefixes.hold(slot, request)

    def _offload(self, slot: int, successor: Request, in_use: int) -> None:
        """Move the prefix that `slot` holds to a spare slot, other than `in_use`, if it is worth keeping."""
        target = self.prefixes.offload_target(slot, successor, self.scheduler.spare_slots())
        if target is not None and target != in_use:
            self._move(slot, target)

    def _move(self, source: int, target: int) -> None:
        self.batch.move(source, target)
        self.prefixes.move(source, target)

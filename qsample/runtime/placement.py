"""Give a request's slot what other caches hold of its prompt. `RowPlacement` and `PagedPlacement` choose the slot."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from qsample.runtime.batch import Batch
from qsample.runtime.prefixes import Match, Prefixes
from qsample.runtime.request import Request, Score
from qsample.runtime.scheduler import Scheduler

Notify = Callable[[Request], None]


class Placement(ABC):
    scheduler: Scheduler

    def __init__(self, batch: Batch, slots: int, prefix_cache: bool) -> None:
        self.batch = batch
        self.prefixes = Prefixes(slots, prefix_cache, batch.backend.layout)
        self.longest = batch.max_context  # the most tokens of one request that the cache has room for
        self._following: list[Request] = []

    @abstractmethod
    def refill(self, notify: Notify) -> None:
        """Before a step, give out the free slots and any memory. `notify` is called for a request that this fails."""

    def retire(self) -> None:  # noqa: B027
        """Take back the memory of the requests that have finished, unless their caches are to be kept."""

    def can_run_ahead(self, rows: Sequence[int]) -> bool:
        """Whether the step after the one in flight can be that of the same slots, with a token each."""
        return False

    def forget(self) -> None:
        """Forget every cached prefix."""
        for slot in range(self.scheduler.capacity):
            self.prefixes.hold(slot, None)

    def catch_up(self) -> None:
        """Copy the shared prefix to each request whose leader has now finished reading its prompt."""
        if not self._following:
            return
        for request in self._following:
            if request.finish_reason:
                request.leader = None
            elif request.leader is not None and not request.leader.in_prompt:
                request.leader = None
                slot = self.scheduler.slot_of(request)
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

    def _seat(self, slot: int, request: Request, match: Match) -> None:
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

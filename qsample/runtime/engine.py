"""The loop: schedule, run, record. Token ids only."""

from collections.abc import Callable

from qsample.backends import Arrays, Setup
from qsample.bundle import Bundle
from qsample.runtime.batch import Batch
from qsample.runtime.prefixes import Match, Prefixes
from qsample.runtime.request import Request
from qsample.runtime.scheduler import Scheduler
from qsample.signature import Status

FAILURES = {
    Status.INVALID_LOGITS: "the logits hold NaN or +inf",
    Status.ALL_MASKED: "every token is forbidden",
}


class Engine:
    def __init__(self, backend: str, bundle: Bundle, setup: Setup, prefix_cache: bool = True) -> None:
        self.batch = Batch(backend, bundle, setup)
        self.scheduler = Scheduler(setup.slots, bundle.manifest.max_chunk)
        self.prefixes = Prefixes(setup.slots, prefix_cache)
        self._following: list[Request] = []

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def step(self, notify: Callable[[Request], None]) -> None:
        """`notify` hears of each request that gains a token or fails. To end a request, set its `finish_reason`."""
        for slot, request, moved_from in self.scheduler.refill():
            if moved_from is None:
                self._admit(slot, request)
            else:
                self._rescue(slot, request, spared=moved_from)
                self._move(moved_from, slot)
        self._catch_up()
        for rows, counts in self.scheduler.runs():
            self._run(rows, counts, notify)
            self._catch_up()

    def forget(self) -> None:
        """After a failure of the back end itself, nothing is known about what any slot holds."""
        self.prefixes.holders[:] = [None] * self.scheduler.capacity

    def _admit(self, slot: int, request: Request) -> None:
        match = self.prefixes.best(request, slot)
        self._rescue(slot, request, spared=match.slot)
        self.batch.admit(slot, request)
        self._reuse(slot, request, match)
        request.leader = self.prefixes.leader(request)
        if request.leader is not None:
            self._following.append(request)

    def _catch_up(self) -> None:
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

    def _reuse(self, slot: int, request: Request, match: Match) -> None:
        if match.length > request.fed:
            self.batch.resume(slot, match.slot, request.tokens[: match.length])
            request.fed = match.length
        self.prefixes.holders[slot] = request

    def _rescue(self, slot: int, successor: Request, spared: int) -> None:
        shelter = self.prefixes.shelter(slot, successor, self.scheduler.unwanted())
        if shelter is not None and shelter != spared:
            self._move(slot, shelter)

    def _move(self, source: int, target: int) -> None:
        self.batch.move(source, target)
        self.prefixes.move(source, target)

    def _run(self, rows: range, counts: list[int], notify: Callable[[Request], None]) -> None:
        requests = self.scheduler.live[rows.start : rows.stop]
        outputs = self.batch.run(rows, [r.tokens[r.fed : r.fed + n] for r, n in zip(requests, counts, strict=True)])
        tokens, statuses = outputs["tokens"][:, 0].tolist(), outputs["status"][:, 0].tolist()
        for row, request in enumerate(requests):
            request.fed += counts[row]
            if tokens[row] >= 0:
                request.append(tokens[row])
                request.truncated |= statuses[row] == Status.TRUNCATED
                if request.params.logprobs is not None:
                    record_logprobs(request, outputs, row)
            elif statuses[row] == Status.IDLE:
                continue
            else:
                request.finish_reason, request.error = "error", FAILURES[statuses[row]]
                self.batch.backend.clear(rows[row])
                self.prefixes.holders[rows[row]] = None
            notify(request)


def record_logprobs(request: Request, outputs: Arrays, row: int) -> None:
    request.logprobs.append(float(outputs["token_logprobs"][row, 0]))
    if count := request.params.logprobs:
        pairs = zip(outputs["top_ids"][row, 0].tolist(), outputs["top_logprobs"][row, 0].tolist(), strict=True)
        ranked = sorted((pair for pair in pairs if pair[1] > float("-inf")), key=lambda pair: (-pair[1], pair[0]))
        request.top_logprobs.append(dict(ranked[:count]))

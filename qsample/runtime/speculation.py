"""Speculative decoding: choose each decode step's drafts, and learn from how many were accepted."""

import time
from collections.abc import Sequence
from itertools import takewhile

from qsample.runtime.drafters import Drafter
from qsample.runtime.pacing import Pacer
from qsample.runtime.request import Request


class Speculation:
    def __init__(self, drafter: Drafter, limit: int) -> None:
        self.drafter, self.limit, self.pacer = drafter, limit, Pacer()
        self._confidences: list[float] = []
        self._started, self._backlog = 0.0, 0

    def draft(self, rows: Sequence[int], requests: Sequence[Request], longest: int) -> list[list[int]]:
        """Each row's drafts. `longest` is the most tokens of one request that the cache has room for."""
        self._started = time.perf_counter()
        self._confidences = [
            self.drafter.confidence(request) if request.pending == 1 and not request.is_beam else 0
            for request in requests
        ]
        pairs = list(zip(requests, self._confidences, strict=True))
        chances = [self.pacer.chance(request, confidence) for request, confidence in pairs]
        limits = [
            min(self.limit, request.room - 1, longest - len(request.tokens)) if confidence else 0
            for request, confidence in pairs
        ]
        self._backlog = sum(self.drafter.backlog(each) for each, limit in zip(requests, limits, strict=True) if limit)
        most = self.pacer.choose(chances, limits, self._backlog, max(request.room for request in requests) - 1)
        if not most:
            return [[] for _ in requests]
        proposed = self.drafter.propose(rows, requests, [min(most, limit) for limit in limits])
        return list(map(_before_any_stop, requests, proposed))

    def learn(self, requests: Sequence[Request], drafts: Sequence[Sequence[int]], accepted: Sequence[int]) -> None:
        seconds = time.perf_counter() - self._started
        self.pacer.note_time(len(requests), max(map(len, drafts)), seconds, sum(accepted), self._backlog)
        for request, confidence, own, kept in zip(requests, self._confidences, drafts, accepted, strict=True):
            if confidence:
                self.pacer.note_drafts(request, confidence, len(own), kept)
            request.drafted += len(own)
            request.accepted += kept


def _before_any_stop(request: Request, drafts: list[int]) -> list[int]:
    """The drafts before the first stop token. The model samples that token itself, and nothing follows it."""
    return list(takewhile(lambda token: token not in request.stop_ids, drafts))

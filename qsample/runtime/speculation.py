"""The drafts of one decode step: how many, which, and what came of them."""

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
        self._started = 0.0

    def draft(self, rows: range, requests: Sequence[Request]) -> list[list[int]]:
        self._started = time.perf_counter()
        self._confidences = [self.drafter.confidence(r) if r.pending == 1 and not r.search else 0 for r in requests]
        pairs = list(zip(requests, self._confidences, strict=True))
        rooms = [min(self.limit, r.max_length - len(r.tokens) - 1) if confidence else 0 for r, confidence in pairs]
        if not (most := self.pacer.choose([self.pacer.chance(*pair) for pair in pairs], rooms)):
            return [[] for _ in requests]
        proposed = self.drafter.propose(rows, requests, [min(most, room) for room in rooms])
        return list(map(_before_any_stop, requests, proposed))

    def learn(self, requests: Sequence[Request], drafts: Sequence[Sequence[int]], accepted: Sequence[int]) -> None:
        self.pacer.note_time(len(requests), max(map(len, drafts)), time.perf_counter() - self._started)
        for request, confidence, own, kept in zip(requests, self._confidences, drafts, accepted, strict=True):
            if confidence:
                self.pacer.note_drafts(request, confidence, len(own), kept)
            request.drafted += len(own)
            request.accepted += kept


def _before_any_stop(request: Request, drafts: list[int]) -> list[int]:
    """Nothing follows a stop token, and the position before it samples it anyway."""
    return list(takewhile(lambda token: token not in request.stop_ids, drafts))

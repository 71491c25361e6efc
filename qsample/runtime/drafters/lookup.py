"""Prompt lookup: find an earlier occurrence of a request's last tokens, and draft what followed it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from qsample.runtime.request import Request

CONFIDENCE = {8: 0.9, 4: 0.6, 2: 0.3}  # by how many tokens match, longest first


@dataclass
class _Index:
    follower: dict[tuple[int, ...], int] = field(default_factory=dict)  # the position after each n-gram's latest use
    read: int = 0


class LookupDrafter:
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Request, _Index] = WeakKeyDictionary()

    def confidence(self, request: Request) -> float:
        return self._find(request)[0]

    def backlog(self, request: Request) -> int:
        return 0

    def propose(self, rows: Sequence[int], requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        drafts = []
        for request, count in zip(requests, counts, strict=True):
            start = self._find(request)[1] if count else 0
            drafts.append((request.tokens[start : start + count] * count)[:count])  # a match near the end is a loop
        return drafts

    def _find(self, request: Request) -> tuple[float, int]:
        tokens = request.tokens
        index = self._indexes.setdefault(request, _Index())
        for end in range(index.read, len(tokens)):
            for size in CONFIDENCE:
                if size <= end:
                    index.follower[tuple(tokens[end - size : end])] = end
        index.read = len(tokens)
        for size, confidence in CONFIDENCE.items():
            start = index.follower.get(tuple(tokens[-size:]))
            if size < len(tokens) and start is not None:
                return confidence, start
        return 0, len(tokens)

"""Draft with a smaller model. It gets the request's parameters and seed, so it draws with the very same noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from qsample.backends import Arrays, Setup
from qsample.backends.pages import PoolIsDry
from qsample.backends.state import PagedBackend
from qsample.bundle import Bundle
from qsample.runtime.request import Request
from qsample.runtime.self_test import open_batch

CONFIDENCE = 0.75
FEW = 8  # this many tokens cost about one step to read


@dataclass
class DraftSlot:
    """What one of the drafter's own slots holds."""

    request: Request
    fed: list[int]  # the request's tokens, then drafts that may have been rejected since
    verified: int = 0  # how many of `fed` are known to be the request's


class ModelDrafter:
    skipped = 0  # how many of a request's first tokens this model is not given

    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        self.batch, self.manifest = open_batch(backend, bundle, setup), bundle.manifest
        self.slots: list[DraftSlot | None] = [None] * setup.slots
        # Roughly how many tokens of each request it has read.
        self._read: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def confidence(self, request: Request) -> float:
        return CONFIDENCE if self.skipped < len(request.tokens) < self.batch.max_context else 0

    def backlog(self, request: Request) -> int:
        unread = len(request.tokens) - self._read.get(request, 0)
        return unread if unread > FEW else 0

    def propose(self, rows: Sequence[int], requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        try:
            return self._draft(rows, requests, counts)
        except PoolIsDry:  # the backlog then tells the pacer what starting again would cost
            for slot in range(len(self.slots)):
                self._forget(slot)
            self._read.clear()
            return [[] for _ in rows]

    def _forget(self, slot: int) -> None:
        if self.slots[slot] is not None:
            self.batch.backend.clear(slot)
            self.slots[slot] = None

    def _draft(self, rows: Sequence[int], requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in rows]
        limits, chunks = [], []
        for slot, request, count in zip(rows, requests, counts, strict=True):
            limit = min(count, self.batch.max_context - len(request.tokens))
            limits.append(limit)
            chunks.append(self._catch_up(slot, request) if limit > 0 else [])
            if limit > 0:
                self._read[request] = len(request.tokens) + limit
        while any(chunks):
            for row, token in enumerate(self._run(rows, chunks)):
                if token >= 0:
                    drafts[row].append(token)
                elif chunks[row]:  # the row failed, and its cache may hold NaN
                    self._forget(rows[row])
                chunks[row] = [token] if token >= 0 and len(drafts[row]) < limits[row] else []
        return drafts

    def feed(self, rows: range, chunks: Sequence[list[int]]) -> Arrays:
        return self.batch.run(rows, chunks)

    def reusable(self, held: DraftSlot, tokens: list[int]) -> int:
        """How much of the slot's cache is right for `tokens`. One token must be left to feed."""
        length = held.verified
        while length < min(len(held.fed), len(tokens) - 1) and held.fed[length] == tokens[length]:
            length += 1
        return min(length, len(tokens) - 1)

    def _run(self, rows: Sequence[int], chunks: Sequence[list[int]]) -> list[int]:
        """The slots between `rows` are idle, since a graph takes a whole range."""
        span, by_slot = range(min(rows), max(rows) + 1), dict(zip(rows, chunks, strict=True))
        tokens = self.feed(span, [by_slot.get(slot, []) for slot in span])["tokens"][:, 0].tolist()
        for slot, chunk in by_slot.items():
            if held := self.slots[slot]:
                held.fed += chunk
        return [tokens[slot - span.start] for slot in rows]

    def _catch_up(self, slot: int, request: Request) -> list[int]:
        """Feed the slot all but the last one or two of the request's tokens, and return those."""
        held = self._follow(slot, request)
        tokens = request.tokens[self.skipped :]
        length = self.reusable(held, tokens)
        if length < len(held.fed):
            del held.fed[length:]
            self.batch.rewind(slot, held.fed)
        max_chunk = self.manifest.max_chunk
        while len(tokens) - len(held.fed) > min(2, max_chunk):
            start = len(held.fed)
            end = min(start + max_chunk, len(tokens) - 1)
            self._run(range(slot, slot + 1), [tokens[start:end]])
        held.verified = len(tokens)
        return tokens[len(held.fed) :]

    def _follow(self, slot: int, request: Request) -> DraftSlot:
        """Move the request's draft state to `slot`, or start it there if it has none."""
        held = self.slots[slot]
        if held is not None and held.request is request:
            return held
        for source, held in enumerate(self.slots):
            if held is not None and held.request is request:
                self.batch.move(source, slot)
                self.slots[slot], self.slots[source] = held, None
                return held
        for other, held in enumerate(self.slots):
            if held is not None and held.request.finish_reason and isinstance(self.batch.backend, PagedBackend):
                self._forget(other)  # to free its pages
        params = replace(request.params, logprobs=None, adapter=None)
        self.batch.admit(slot, replace(request, params=params, prompt_length=request.prompt_length - self.skipped))
        held = self.slots[slot] = DraftSlot(request, [])
        return held

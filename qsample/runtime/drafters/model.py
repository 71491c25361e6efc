"""Draft with a smaller model. It gets the request's parameters and seed, so it draws with the very same noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qsample.backends import Arrays, Setup
from qsample.bundle import TOKENIZER, Bundle
from qsample.errors import ParameterError
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.runtime.tokenizer import Tokenizer

CONFIDENCE = 0.75


@dataclass
class Seat:
    """What one of the drafter's own slots holds."""

    request: Request
    fed: list[int]  # the request's tokens, then drafts that may have been rejected since
    sure: int = 0  # how many of `fed` are known to be the request's


class ModelDrafter:
    sees_prompts = False
    skipped = 0  # of a request's first tokens, which this model is not given

    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        self.batch, self.manifest = Batch(backend, bundle, setup), bundle.manifest
        self.seats: list[Seat | None] = [None] * setup.slots

    def confidence(self, request: Request) -> float:
        return CONFIDENCE if self.skipped < len(request.tokens) < self.manifest.max_context else 0

    def propose(self, rows: range, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in rows]
        counts = [min(n, self.manifest.max_context - len(r.tokens)) for r, n in zip(requests, counts, strict=True)]
        chunks = [self._catch_up(slot, r) if n > 0 else [] for slot, r, n in zip(rows, requests, counts, strict=True)]
        while any(chunks):
            for row, token in enumerate(self._run(rows, chunks)):
                if token >= 0:
                    drafts[row].append(token)
                elif chunks[row]:  # it failed, and its cache may hold NaN
                    self.batch.backend.clear(rows[row])
                    self.seats[rows[row]] = None
                chunks[row] = [token] if token >= 0 and len(drafts[row]) < counts[row] else []
        return drafts

    def observe(self, request: Request, outputs: Arrays, row: int, settled: int) -> None:
        pass

    def feed(self, rows: range, chunks: Sequence[list[int]]) -> Arrays:
        return self.batch.run(rows, chunks)

    def reusable(self, seat: Seat, tokens: list[int]) -> int:
        """How much of the seat's cache is right for `tokens`. One token must be left to feed."""
        length = seat.sure
        while length < min(len(seat.fed), len(tokens) - 1) and seat.fed[length] == tokens[length]:
            length += 1
        return min(length, len(tokens) - 1)

    def _run(self, rows: range, chunks: Sequence[list[int]]) -> list[int]:
        outputs = self.feed(rows, chunks)
        for slot, chunk in zip(rows, chunks, strict=True):
            if (seat := self.seats[slot]) is not None:
                seat.fed += chunk
        return outputs["tokens"][:, 0].tolist()

    def _catch_up(self, slot: int, request: Request) -> list[int]:
        """Bring the slot to within two tokens of the request's end, and return those."""
        seat, tokens = self._seat(slot, request), request.tokens[self.skipped :]
        if (length := self.reusable(seat, tokens)) < len(seat.fed):
            del seat.fed[length:]
            self.batch.rewind(slot, seat.fed)
        while (behind := len(tokens) - len(seat.fed)) > min(2, self.manifest.max_chunk):
            start = len(seat.fed)
            self._run(range(slot, slot + 1), [tokens[start : start + min(behind - 1, self.manifest.max_chunk)]])
        seat.sure = len(tokens)
        return tokens[len(seat.fed) :]

    def _seat(self, slot: int, request: Request) -> Seat:
        """Follow the request to `slot`, or start it there."""
        if (seat := self.seats[slot]) is not None and seat.request is request:
            return seat
        for source, seat in enumerate(self.seats):
            if seat is not None and seat.request is request:
                self.batch.move(source, slot)
                self.seats[slot], self.seats[source] = seat, None
                return seat
        params = replace(request.params, logprobs=None)
        self.batch.admit(slot, replace(request, params=params, prompt_length=request.prompt_length - self.skipped))
        seat = self.seats[slot] = Seat(request, [])
        return seat


def check_same_tokenizer(draft: Bundle, target: Bundle) -> None:
    ours, theirs = (
        Tokenizer(bundle).vocabulary() if TOKENIZER in bundle.manifest.files else bundle.manifest.num_valid
        for bundle in (draft, target)
    )
    if ours != theirs:
        raise ParameterError(f"speculate: the draft model {draft.path} has another tokenizer than {target.path}")

"""Draft with the checkpoint's multi-token-prediction head.

It is a one-layer model whose input is a token together with the hidden state that predicted that token. For the
request's own tokens that is the main model's state; for a draft it is the head's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from qsample.backends import Arrays, Setup
from qsample.bundle import Bundle
from qsample.runtime.drafters.model import DraftSlot, ModelDrafter
from qsample.runtime.request import Request
from qsample.signature import PREVIOUS_HIDDEN


@dataclass
class _States:
    real: list[np.ndarray] = field(default_factory=list)  # the main model's hidden state at each position
    drafted: np.ndarray | None = None  # the head's own latest hidden state


class MtpDrafter(ModelDrafter):
    skipped = 1

    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        super().__init__(backend, bundle, setup)
        self._states: WeakKeyDictionary[Request, _States] = WeakKeyDictionary()

    def observe(self, request: Request, outputs: Arrays, row: int, settled: int) -> None:
        """Keep the main model's hidden states for the first `settled` tokens of a row: all but rejected drafts."""
        real = self._states.setdefault(request, _States()).real
        real[request.fed - settled :] = outputs["hidden_states"][row, :settled].copy()  # an evicted request starts over

    def reusable(self, held: DraftSlot, tokens: list[int]) -> int:
        """How much of the slot's cache is right. Accepted drafts are fed again, with the main model's state."""
        return min(held.verified, len(tokens) - 1)

    def feed(self, rows: range, chunks: Sequence[list[int]]) -> Arrays:
        by_token = {}
        active = [(row, held) for row, held in enumerate(self.slots[rows.start : rows.stop]) if held and chunks[row]]
        for row, held in active:
            states = self._states[held.request]
            start, count = len(held.fed), len(chunks[row])
            hidden = states.real[start : start + count] if start < len(states.real) else [states.drafted]
            by_token[row] = {PREVIOUS_HIDDEN: np.array(hidden)}
        outputs = self.batch.run(rows, chunks, by_token=by_token)
        for row, held in active:
            self._states[held.request].drafted = outputs["hidden_states"][row, len(chunks[row]) - 1].copy()
        return outputs

"""The protocol of a back end, and a base for one that keeps its state in arrays."""

from abc import ABC, abstractmethod
from collections import UserDict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from qsample.backends import Arrays, Step
from qsample.backends.pages import Pool
from qsample.bundle import Bundle
from qsample.bundle.layout import Layout
from qsample.errors import QsampleError
from qsample.processing import Processing
from qsample.signature import Port

# The inputs that describe a flat step. The caller refills the first so many entries of each of the first two.
RUNS = "runs"  # int32, a `kernels.host.Run` for each slot that takes part
FLAT_IDS = "flat_ids"  # int32, their tokens
SIZES = "sizes"  # int32 [3]: how many runs, tokens and picks there are
LATEST = -2  # in place of an id, for a back end that runs ahead: the token that the slot drew in its latest step


class Awaited(UserDict[str, np.ndarray]):
    """A run's outputs, which are fetched when they are first read."""

    def __init__(self, fetch: Callable[[], Arrays]) -> None:
        self._fetch = fetch

    @cached_property
    def data(self) -> Arrays:  # type: ignore[override]
        return self._fetch()


class Backend(ABC):
    """What the engine sees of a runtime: it runs steps, and holds each slot's state between them."""

    layout: Layout
    processing: Processing | None = None  # what its sampler has, if that is more than the bundle's graphs have
    has_decode_graph = False  # whether a decode step is spared the padding to a static sequence length
    can_score = False  # whether a step that is given TARGET_IDS also returns the outputs of `scorer_signature`
    stages = 1  # how many runs it works on at once. With several, a step returns at once and reading its outputs waits
    runs_ahead = False  # whether a step returns at once, and the next may be queued before its outputs are read
    may_leak = False  # whether `leak_check` must test that its attention stops at a row's live length
    survives_fork = False  # whether a forked child can run it, with none of its threads, and no device or cluster
    joins_shards = False  # whether it can run one shard of a tensor-parallel model

    @classmethod
    def can_run(cls, bundle: Bundle, slots: int) -> bool:
        """Whether the bundle has a graph that suits this back end, and this machine can run it. `auto` asks."""
        return False

    @abstractmethod
    def bind(self, rows: range, inputs: Arrays) -> Step:
        """Prepare to run the slots `rows`.

        The step reads `inputs` afresh at each call, so the caller refills them in place. Its own argument holds the
        inputs that move between calls. With one stage, what it returns is valid until the next call.
        """

    def check_idle(self, seconds: float) -> None:  # noqa: B027
        """Raise unless its other processes answer in time. Any thread may ask, while there is no run to show it."""

    def encode(self, slot: int, features: np.ndarray) -> None:
        """Fill a slot's fixed state from a window of audio."""
        raise QsampleError("this back end runs text models only", field="backend")

    @abstractmethod
    def copy(self, source: int, target: int, length: int) -> None:
        """Give one slot what another holds after `length` tokens."""

    @abstractmethod
    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        """Replace a slot's history: a row for each of `layout.history`. That of the tokens may stop short."""

    @abstractmethod
    def clear(self, slot: int) -> None:
        """Zero a slot's state. After a failure its cache may hold NaN, which an attention mask does not hide."""


class PagedBackend(Backend):
    """A back end that runs a program. It is bound once, to all the slots, and any of them may take part in a step.

    The sampler's outputs, and `mask_index`, have a row for each run. Scores and logits have one for each pick.
    """

    pool: Pool  # the caller reserves the pages that a step will write
    returns_logits: bool  # if so, every run must pick some


class ArrayBackend(Backend):
    """A back end whose state is in numpy arrays or torch tensors, with a row for each slot."""

    state: dict[str, Any]

    def rows(self, port: Port, rows: range) -> Any:
        return self.state[port.name][rows.start : rows.stop]

    def copy(self, source: int, target: int, length: int) -> None:
        for span in self.layout.live(length) if source != target else ():
            array = self.state[span.port.name]
            array[target][span.slices] = array[source][span.slices]

    def set_history(self, slot: int, history: Sequence[Any]) -> None:
        for port, row in zip(self.layout.history, history, strict=True):
            self.state[port.name][slot, : len(row)] = row

    def clear(self, slot: int) -> None:
        for array in self.state.values():
            array[slot] = 0

"""Run ranks on threads of this process, so that the export's check needs no cluster."""

import os
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from qsample.backends.split.rank import Rank, Work


class Threads:
    """Ranks on a thread each. A rank takes its calls in order, and each call returns a handle at once."""

    def __init__(self, count: int) -> None:
        self.hosts = ["127.0.0.1"] * count
        self.threads = [max(1, (os.cpu_count() or 1) // count)] * count  # how many each rank may compute with
        self._ranks, self._pools = [Rank() for _ in range(count)], [futures.ThreadPoolExecutor(1) for _ in range(count)]

    def call(self, rank: int, method: str, *arguments: Any) -> futures.Future[Any]:
        return self._pools[rank].submit(getattr(self._ranks[rank], method), *arguments)

    def step(self, rank: int, work: Work, hidden: Any) -> tuple[Any, Any]:
        """Start a run on the handle of a hidden state. Returns handles of the outputs and the next hidden state."""
        pool, own = self._pools[rank], self._ranks[rank]
        both = pool.submit(lambda: own.step(work, hidden and hidden.result()))
        return pool.submit(lambda: both.result()[0]), pool.submit(lambda: both.result()[1])

    def wait(self, handles: Sequence[futures.Future[Any]]) -> list[Any]:
        """Wait for the results. The first failure is raised at once, since other ranks may be waiting for that one."""
        for handle in futures.as_completed(handles):
            handle.result()
        return [handle.result() for handle in handles]

    def answer_within(self, seconds: float) -> bool:
        """Whether every rank answers in time, which a thread always does."""
        return True

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        self._ranks = []

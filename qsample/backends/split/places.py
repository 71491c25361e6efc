"""Where ranks run. A rank takes its calls in order, and each call returns a handle at once."""

import os
from collections.abc import Sequence
from concurrent import futures
from typing import Any, Protocol

from qsample.backends.split.rank import Rank, Work


class Places(Protocol):
    hosts: list[str]  # by rank
    threads: list[int]  # that each rank may use without crowding the others

    def call(self, rank: int, method: str, *arguments: Any) -> Any: ...

    def step(self, rank: int, work: Work, hidden: Any) -> tuple[Any, Any]:
        """Takes and gives handles. The hidden state goes from rank to rank, and not through this process."""

    def wait(self, handles: Sequence[Any]) -> list[Any]:
        """Raises as soon as any has failed, since the others may be waiting for that one."""

    def answer_within(self, seconds: float) -> bool:
        """Whether every rank does. Raises if one is gone."""

    def close(self) -> None: ...


class Threads:
    """Of this process, so that the export's check needs no cluster."""

    def __init__(self, count: int) -> None:
        self.hosts, self.threads = ["127.0.0.1"] * count, [max(1, (os.cpu_count() or 1) // count)] * count
        self._ranks, self._pools = [Rank() for _ in range(count)], [futures.ThreadPoolExecutor(1) for _ in range(count)]

    def call(self, rank: int, method: str, *arguments: Any) -> futures.Future[Any]:
        return self._pools[rank].submit(getattr(self._ranks[rank], method), *arguments)

    def step(self, rank: int, work: Work, hidden: Any) -> tuple[Any, Any]:
        pool, own = self._pools[rank], self._ranks[rank]
        both = pool.submit(lambda: own.step(work, hidden and hidden.result()))
        return pool.submit(lambda: both.result()[0]), pool.submit(lambda: both.result()[1])

    def wait(self, handles: Sequence[futures.Future[Any]]) -> list[Any]:
        for handle in futures.as_completed(handles):
            handle.result()
        return [handle.result() for handle in handles]

    def answer_within(self, seconds: float) -> bool:
        return True

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        self._ranks = []

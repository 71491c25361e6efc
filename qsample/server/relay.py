"""Carries output from the worker's thread to the event loop, so that the worker never waits for a caller."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from qsample.runtime.worker import Job, Worker
from qsample.server.errors import ApiError
from qsample.server.metrics import Metrics
from qsample.text.reply import Piece

# Sending a chunk takes a core and the GIL from the worker, so text is gathered first, for longer with more streams.
GATHER_SECONDS = 0.015
GATHER_SECONDS_PER_STREAM = 0.008
MAX_GATHER_SECONDS = 0.15
MAX_TAKEN = 64  # pieces at a time, so that a reader who has fallen behind does not have the loop to itself


class Delta(NamedTuple):
    """The output that one choice has added since it was last reported."""

    index: int  # type: ignore[assignment]  # OpenAI's word, which hides tuple.index
    piece: Piece
    generated: int  # tokens so far
    finish_reason: str | None

    @classmethod
    def whole(cls, index: int, job: Job) -> "Delta":
        assert job.text is not None
        return cls(index, job.text.whole, job.request.generated, job.request.finish_reason)


class Collector:
    """One HTTP request's share of the capacity, its jobs, and their output until it is sent."""

    def __init__(self, slots: int) -> None:
        self.slots = slots  # how many slots the request holds or waits for
        self.running: dict[int, Job] = {}  # a job refers to its collector, so keeping it longer makes a cycle
        self.deltas: deque[Delta] = deque()
        self.changed = asyncio.Event()
        self.loop = asyncio.get_running_loop()

    def take(self) -> list[Delta]:
        """Return the output that is waiting, merged into one delta for each choice."""
        merged: dict[int, Delta] = {}
        for _ in range(min(len(self.deltas), MAX_TAKEN)):
            delta = self.deltas.popleft()
            earlier = merged.get(delta.index)
            if earlier is not None:
                delta = delta._replace(piece=earlier.piece + delta.piece)
            merged[delta.index] = delta
        if not self.deltas:
            self.changed.clear()
        return list(merged.values())


class Relay:
    def __init__(self, worker: Worker, slots: int, max_queue: int, metrics: Metrics) -> None:
        self._worker, self._metrics = worker, metrics
        self._slots, self._capacity = slots, slots + max_queue
        self._collectors: set[Collector] = set()  # used only on the event loop
        self._touched: set[Collector] = set()  # this and `_due` are used only on the worker's thread
        self._due = 0.0
        worker.on_step = self._stepped

    @contextmanager
    def admit(self, slots: int) -> Iterator[Collector]:
        """Reserve room for a request, or refuse it. Leaving the block cancels its unfinished jobs."""
        if slots > self._capacity:
            raise ApiError(400, f"this request needs {slots} places, and slots and queue have {self._capacity}", "n")
        taken = [each.slots for each in self._collectors if each.slots]
        gets_a_slot_at_once = slots == 1 and len(taken) < self._slots  # it takes one from a caller who has several
        if slots + sum(taken) > self._capacity and not gets_a_slot_at_once:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full", headers={"Retry-After": "1"})
        collector = Collector(slots)
        self._collectors.add(collector)
        try:
            yield collector
        finally:
            self._collectors.remove(collector)
            self._worker.cancel(collector.running.copy().values())

    def submit(self, collector: Collector, jobs: list[Job], stream: bool, arrival: float) -> None:
        collector.running = dict(enumerate(jobs))
        for index, job in enumerate(jobs):
            if stream:
                job.on_text = partial(self._wrote, collector, index)
            job.result.add_done_callback(partial(self._ended, collector, index, arrival))
        self._worker.submit(jobs)

    def _wrote(self, collector: Collector, index: int, piece: Piece) -> None:
        generated = collector.running[index].request.generated
        collector.deltas.append(Delta(index, piece, generated, None))
        self._touched.add(collector)
        if generated == 1:
            self._due = 0.0

    def _ended(self, collector: Collector, index: int, arrival: float, _: object) -> None:
        job = collector.running.pop(index)
        self._metrics.record(job, arrival)
        collector.slots = collector.slots - 1 if collector.running else 0  # beams may outnumber their jobs
        collector.deltas.append(Delta(index, Piece(), job.request.generated, job.request.finish_reason))
        self._touched.add(collector)
        self._due = 0.0

    def _stepped(self) -> None:
        now = time.monotonic()
        if not self._touched or now < self._due:
            return
        collectors, self._touched = self._touched, set()
        self._due = now + min(GATHER_SECONDS + GATHER_SECONDS_PER_STREAM * len(collectors), MAX_GATHER_SECONDS)
        loop = next(iter(collectors)).loop
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_wake, collectors)


def _wake(collectors: set[Collector]) -> None:
    for collector in collectors:
        collector.changed.set()

"""Between the worker's thread and the event loop. The worker never waits for a caller."""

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

# Each chunk takes a core and the interpreter from the worker, so text in mid-stream gathers: longer for more streams.
GATHER_SECONDS, GATHER_EACH, GATHER_MOST = 0.015, 0.008, 0.15
MAX_TAKEN = 64  # pieces at a time, so that a reader who has fallen behind does not have the loop to itself


class News(NamedTuple):
    index: int  # type: ignore[assignment]  # OpenAI's word, which hides tuple.index
    text: str
    tokens: int  # generated so far
    finish_reason: str | None


class Ticket:
    """One HTTP request's place in the queue, and then its jobs."""

    def __init__(self, slots: int) -> None:
        self.slots = slots  # that it holds or waits for
        self.running: dict[int, Job] = {}  # a job refers to its ticket, so one kept past its end would be a cycle
        self.news: deque[News] = deque()
        self.changed = asyncio.Event()
        self.loop = asyncio.get_running_loop()

    def take(self) -> list[News]:
        """What has happened to each choice since the last call."""
        merged: dict[int, News] = {}
        for _ in range(min(len(self.news), MAX_TAKEN)):
            news = self.news.popleft()
            earlier = merged.get(news.index)
            merged[news.index] = news if earlier is None else news._replace(text=earlier.text + news.text)
        if not self.news:
            self.changed.clear()
        return list(merged.values())


class Relay:
    def __init__(self, worker: Worker, capacity: int, metrics: Metrics) -> None:
        """`capacity` is the slots plus the queue."""
        self._worker, self._capacity, self._metrics = worker, capacity, metrics
        self._tickets: set[Ticket] = set()  # the loop's alone
        self._touched: set[Ticket] = set()  # this and the next are the worker's alone
        self._due = 0.0
        worker.on_step = self._stepped

    @contextmanager
    def ticket(self, slots: int) -> Iterator[Ticket]:
        """Leaving the block cancels whatever has not finished."""
        if slots > self._capacity:
            raise ApiError(400, f"this request needs {slots} places, and slots and queue have {self._capacity}", "n")
        if slots + sum(each.slots for each in self._tickets) > self._capacity:
            raise ApiError(429, "the queue is full; try again shortly", code="queue_full", headers={"Retry-After": "1"})
        self._tickets.add(ticket := Ticket(slots))
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            self._worker.cancel(ticket.running.copy().values())

    def submit(self, ticket: Ticket, jobs: list[Job], stream: bool, arrival: float) -> None:
        ticket.running = dict(enumerate(jobs))
        for index, job in enumerate(jobs):
            if stream:
                job.on_text = partial(self._wrote, ticket, index)
            job.result.add_done_callback(partial(self._ended, ticket, index, arrival))
        self._worker.submit(jobs)

    def _wrote(self, ticket: Ticket, index: int, piece: str) -> None:
        tokens = ticket.running[index].request.generated
        ticket.news.append(News(index, piece, tokens, None))
        self._touched.add(ticket)
        if tokens == 1:
            self._due = 0.0

    def _ended(self, ticket: Ticket, index: int, arrival: float, _: object) -> None:
        job = ticket.running.pop(index)
        self._metrics.record(job, arrival)
        ticket.slots = ticket.slots - 1 if ticket.running else 0  # beams may outnumber their jobs
        ticket.news.append(News(index, "", job.request.generated, job.request.finish_reason))
        self._touched.add(ticket)
        self._due = 0.0

    def _stepped(self) -> None:
        if self._touched and (now := time.monotonic()) >= self._due:
            tickets, self._touched = self._touched, set()
            self._due = now + min(GATHER_SECONDS + GATHER_EACH * len(tickets), GATHER_MOST)
            with suppress(RuntimeError):  # the loop has closed
                next(iter(tickets)).loop.call_soon_threadsafe(_wake, tickets)


def _wake(tickets: set[Ticket]) -> None:
    for ticket in tickets:
        ticket.changed.set()

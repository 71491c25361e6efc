"""One thread drives the engine while there is work, so that any number of callers share its batch."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from qsample.errors import QsampleError, first_line
from qsample.runtime.engine import Engine
from qsample.runtime.request import Completion, Request
from qsample.runtime.text import Text


@dataclass(eq=False)
class Job:
    request: Request
    text: Text | None  # None for a bundle without a tokenizer
    on_text: Callable[[str], None] | None = None  # called on the worker's thread, so it must not block
    result: Future[Completion] = field(default_factory=Future)
    first_token_at: float | None = None  # by time.monotonic


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.on_step: Callable[[], None] | None = None  # called on the worker's thread, after the step's `on_text`s
        self._lock = threading.RLock()  # a dropped Stream may cancel from inside the garbage collector
        self._arrived: list[Job] = []
        self._cancelled: list[Job] = []
        self._thread: threading.Thread | None = None
        self._jobs: dict[Request, Job] = {}  # the worker's thread alone touches these, and the engine
        self._closing = False
        _workers.add(self)

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for job in jobs:
                job.result.set_running_or_notify_cancel()  # from here on only `cancel` ends it
                self._arrived.append(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="qsample", daemon=True)
                self._thread.start()

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Free these jobs' slots at the next step. Each result is then what had been generated."""
        with self._lock:
            self._cancelled += [job for job in jobs if not job.result.done()]

    def load(self) -> tuple[int, int]:
        """How many slots are in use, and how many more are waited for. Any thread may ask."""
        scheduler = self.engine.scheduler
        arrived = len(self._arrived)
        return sum(map(_is_wanted, scheduler.live.copy())), arrived + sum(map(_is_wanted, scheduler.waiting.copy()))

    def _run(self) -> None:
        while self._take_orders():
            try:
                self.engine.step(self._advance)
            except Exception as error:
                self._fail_running(error)
            if self.on_step is not None:
                self.on_step()

    def _take_orders(self) -> bool:
        with self._lock:
            arrived, cancelled, self._arrived, self._cancelled = self._arrived, self._cancelled, [], []
            if self._closing or not (arrived or self._jobs):
                self._thread = None
                return False
        for job in arrived:
            self._jobs[job.request] = job
            if job.request.finish_reason:  # it failed while it was being prepared
                self._advance(job.request)
            else:
                self.engine.add(job.request)
        for job in cancelled:
            if job.request in self._jobs:
                job.request.finish_reason = "cancelled"
                self._advance(job.request)
        if cancelled:  # or callers who come and go while every slot is busy would pile up
            self.engine.scheduler.waiting = deque(filter(_is_wanted, self.engine.scheduler.waiting))
        return True

    def _advance(self, request: Request) -> None:
        job = self._jobs[request]
        if job.first_token_at is None and request.generated:
            job.first_token_at = time.monotonic()
        if job.text is not None and (request.finish_reason or job.on_text or request.params.stop):
            piece = job.text.advance()
            if piece and job.on_text is not None:
                job.on_text(piece)
        if request.finish_reason:
            completion = request.completion("" if job.text is None else job.text.text)
            self._jobs.pop(request).result.set_result(completion)

    def _fail_running(self, cause: Exception) -> None:
        """The back end itself failed."""
        error = cause if isinstance(cause, QsampleError) else QsampleError(f"the back end failed: {first_line(cause)}")
        error.__cause__ = error.__cause__ if error is cause else cause
        for request, job in self._jobs.items():
            request.finish_reason = "error"
            job.result.set_exception(error)
        self._jobs.clear()
        self.engine.placement.forget()


def _is_wanted(request: Request) -> bool:
    """The scheduler holds on to a finished request, and to the beams of a finished search, until its next step."""
    return not all(each.finish_reason for each in (request.search.wanted if request.search else [request]))


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@atexit.register
def _stop_workers() -> None:
    """A thread that is inside the runtime while the interpreter shuts down would abort the process."""
    for worker in list(_workers):
        worker._closing = True
        if (thread := worker._thread) is not None:
            thread.join()

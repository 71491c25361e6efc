"""One thread drives the engine while there is work, so that any number of callers share its batch."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from qsample.backends import forks
from qsample.errors import QsampleError, first_line
from qsample.runtime.beams import Search
from qsample.runtime.engine import Engine
from qsample.runtime.request import Completion, Request
from qsample.runtime.searches import Searches
from qsample.text.output import Output
from qsample.text.reply import Piece

_FORKED = f"this process was forked while the model was running. {forks.ADVICE}"
_LAST_STEP_SECONDS = 5  # how long a fork waits for a thread that has no work left


@dataclass(eq=False)
class Job:
    request: Request
    text: Output | None  # None for a bundle without a tokenizer
    on_text: Callable[[Piece], None] | None = None  # called on the worker's thread, so it must not block
    result: Future[Completion] = field(default_factory=Future)
    first_token_at: float | None = None  # by time.monotonic
    search: Search | None = None  # the beam search that gives this request its tokens


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.on_step: Callable[[], None] | None = None  # called on the worker's thread, after the step's `on_text`s
        self._lock = threading.RLock()  # a dropped Stream may cancel from inside the garbage collector
        self._arrived: list[Job] = []
        self._cancelled: list[Job] = []
        self._thread: threading.Thread | None = None
        self._jobs: dict[Request, Job] = {}  # the worker's thread alone touches these, and the engine
        self._searches = Searches(engine)
        self._closing = False
        self._is_forked = False  # this process was forked in the middle of a step, and lacks the thread
        self.step_began: float | None = None  # when the current step began, by time.monotonic; None while idle
        self.has_failed = False  # a step has failed, and no request has had a token since
        _workers.add(self)
        atexit.unregister(_stop_workers)
        atexit.register(_stop_workers)  # last, so that it runs before whatever the back end's libraries do at exit

    def submit(self, jobs: Iterable[Job]) -> None:
        if self._is_forked:
            raise QsampleError(_FORKED)
        forks.check_usable(self.engine.batch.backend)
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
        arrived = len(self._arrived)
        running, waiting = self.engine.load()
        return running, arrived + waiting

    def _run(self) -> None:
        while changes := self._take_changes():
            self.step_began = time.monotonic()
            try:
                self._step(*changes)
            except BaseException as error:  # even a library's panic, or callers would wait for ever
                self.has_failed = True
                self._fail_running(error)
            if self.on_step is not None:
                with suppress(BaseException):
                    self.on_step()

    def _take_changes(self) -> tuple[list[Job], list[Job]] | None:
        """What callers have submitted and cancelled since the last step. None once there is no more to do."""
        with self._lock:
            arrived, self._arrived = self._arrived, []
            cancelled, self._cancelled = self._cancelled, []
            if self._closing or not (arrived or self._jobs):
                self._thread = self.step_began = None
                return None
            self._jobs.update((job.request, job) for job in arrived)
        return arrived, cancelled

    def _step(self, arrived: list[Job], cancelled: list[Job]) -> None:
        for job in arrived:
            if job.request.finish_reason:  # it failed while it was being prepared
                self._advance(job.request)
            elif job.search is not None:
                self._searches.add(job.search)
            else:
                self.engine.add(job.request)
        if cancelled:
            self._stop(cancelled)
        self.engine.step(self._advance)
        self._searches.advance(self._advance)
        if not self._jobs:
            self.engine.retire()

    def _stop(self, jobs: list[Job]) -> None:
        # A job may have been cancelled twice, or have finished since.
        requests = dict.fromkeys(job.request for job in jobs if job.request in self._jobs)
        self.engine.cancel(requests)
        self._searches.release_finished()
        for request in requests:
            self._advance(request)

    def _advance(self, request: Request) -> None:
        job = self._jobs[request]
        if job.first_token_at is None and request.generated:
            job.first_token_at, self.has_failed = time.monotonic(), False
        try:
            if job.text is not None and (request.finish_reason or job.on_text or job.text.is_eager):
                piece = job.text.advance()
                if piece and job.on_text is not None:
                    job.on_text(piece)
            if request.finish_reason:
                completion = request.completion(Piece() if job.text is None else job.text.whole)
        except BaseException as cause:  # the failure is this job's alone
            _fail(self._jobs.pop(request), _as_error("handling its text failed", cause))
            return
        if request.finish_reason:
            with suppress(BaseException):  # raised by a callback, which runs once the result is set
                self._jobs.pop(request).result.set_result(completion)

    def _fail_running(self, cause: BaseException) -> None:
        """Fail every running job, after the back end itself has failed."""
        error, jobs, self._jobs = _as_error("the back end failed", cause), self._jobs, {}
        for request in jobs:
            request.fail(error)
        self._searches.release_finished()
        self.engine.forget_caches()
        for job in jobs.values():
            _fail(job, error)


def _as_error(what: str, cause: BaseException) -> QsampleError:
    if isinstance(cause, QsampleError):
        return cause
    error = QsampleError(f"{what}: {first_line(cause)}")
    error.__cause__ = cause
    return error


def _fail(job: Job, error: QsampleError) -> None:
    job.request.fail(error)
    with suppress(BaseException):  # raised by a callback
        job.result.set_exception(error)


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _before_fork() -> None:
    """Wait for threads that have no work left: a caller gets its last result a moment before the thread ends."""
    for worker in list(_workers):
        thread = worker._thread
        if thread and thread is not threading.current_thread() and not (worker._arrived or worker._jobs):
            thread.join(_LAST_STEP_SECONDS)


def _after_fork() -> None:
    for worker in _workers:
        worker._lock = threading.RLock()
        if worker._thread is not None:
            worker._thread, worker._is_forked = None, True
            for job in [*worker._arrived, *worker._jobs.values()]:
                _fail(job, QsampleError(_FORKED))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def _stop_workers() -> None:
    """Stop the workers at exit. A thread inside the runtime while Python shuts down would abort the process."""
    for worker in list(_workers):
        worker._closing = True
        if (thread := worker._thread) is not None:
            thread.join()
        if worker.engine.images is not None:
            worker.engine.images.wait()

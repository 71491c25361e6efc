"""The pool that draws a dataset's samples: its interface, and the one that runs on this machine."""

from concurrent.futures import Future
from typing import Any, Protocol

from qsample.params import SamplingParams
from qsample.runtime.request import Completion
from qsample.runtime.runner import Runner
from qsample.runtime.worker import Job


class Pool(Protocol):
    capacity: int  # samples to keep in flight, so that no slot waits for one

    def submit(self, prompt: list[int], params: SamplingParams) -> Future[Completion]: ...

    def unfinished_tokens(self) -> int:
        """The number of tokens that the samples in flight have generated, or 0 if that is unknown."""
        return 0

    def stalled(self) -> None:
        """Called when no sample has finished for a while."""
        return

    def close(self) -> None:
        """Abandon the samples in flight."""


def with_backlog(slots: int) -> int:
    return 2 * slots  # every slot may finish at one step


class LocalPool(Pool):
    def __init__(self, model: str, **options: Any) -> None:
        self._runner = Runner(model, **options)
        self.bundle, self.capacity = self._runner.bundle, with_backlog(self._runner.slots)
        self._jobs: set[Job] = set()

    def submit(self, prompt: list[int], params: SamplingParams) -> Future[Completion]:
        (job,) = self._runner.jobs(prompt, params)
        if job.request.failure:
            raise job.request.failure
        self._jobs.add(job)
        job.result.add_done_callback(lambda _: self._jobs.discard(job))
        self._runner.worker.submit([job])
        return job.result

    def unfinished_tokens(self) -> int:
        return sum(job.request.generated for job in self._jobs.copy())

    def close(self) -> None:
        self._runner.worker.cancel(self._jobs.copy())

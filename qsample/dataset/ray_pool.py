"""Samples drawn on a Ray cluster, by actors with an engine each. Ray places, restarts and retries them."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from qsample.backends import ON_NVIDIA
from qsample.backends.split import cluster
from qsample.dataset.folder import Settings
from qsample.dataset.plan import describe_model
from qsample.dataset.pools import LocalPool, Pool, with_backlog
from qsample.errors import QsampleError, first_line
from qsample.params import SamplingParams
from qsample.runtime.request import Completion

RETRIES = 8  # times that a sample is tried again after its actor died


class Drawer:
    """The Ray actor. It loads the model at the first sample, so that a failure to load is that sample's error."""

    def __init__(self, model: str, expected: Settings, options: dict[str, Any]) -> None:
        self._model, self._expected, self._options = model, expected, options
        self._pool: LocalPool | None = None

    async def draw(self, prompt: list[int], params: SamplingParams) -> Completion:
        if self._pool is None:
            pool = LocalPool(self._model, **self._options)
            if describe_model(pool.bundle) != self._expected:
                raise QsampleError(f"on one of the cluster's machines, {self._model} is another model")
            self._pool = pool
        return await asyncio.wrap_future(self._pool.submit(prompt, params))


@dataclass(eq=False)
class _Actor:
    handle: Any
    load: int = 0


class RayPool(Pool):
    def __init__(self, address: str, workers: int | None, model: str, expected: Settings, **options: Any) -> None:
        """`expected` describes the model that every worker must find. `options` are those of each worker's engine."""
        self._ray = ray = cluster.connect(address)
        uses_gpus = options["backend"] in ("auto", *ON_NVIDIA)
        workers, share, gpu_share = cluster.shares(cluster.machines(ray), workers, uses_gpus)
        options["threads"] = options["threads"] or max(1, int(share))
        self.capacity = workers * with_backlog(options["slots"])
        actor = ray.remote(Drawer).options(
            num_cpus=min(options["threads"], share if share < 1 else int(share)),
            num_gpus=gpu_share,
            max_restarts=-1,
            max_task_retries=RETRIES,
            max_concurrency=with_backlog(options["slots"]),
        )
        self._actors = [_Actor(actor.remote(model, expected, options)) for _ in range(workers)]
        self._lock = threading.RLock()  # results arrive on Ray's threads
        self._open: dict[Future[Completion], tuple[list[int], SamplingParams]] = {}  # oldest first

    def submit(self, prompt: list[int], params: SamplingParams) -> Future[Completion]:
        result: Future[Completion] = Future()
        with self._lock:
            self._open[result] = prompt, params
            self._send(min(self._actors, key=lambda actor: actor.load), result)
        return result

    def stalled(self) -> None:
        """Give the oldest samples to an idle actor too: one whose machine is gone may wait for another for ever."""
        with self._lock:
            if idle := next((actor for actor in self._actors if not actor.load), None):
                for result in list(self._open)[: self.capacity // len(self._actors)]:
                    self._send(idle, result)

    def close(self) -> None:
        with self._lock:
            self._open.clear()
        self._ray.shutdown()

    def _send(self, actor: _Actor, result: Future[Completion]) -> None:
        def arrive(answer: Future[Completion]) -> None:
            with self._lock:
                actor.load -= 1
                if self._open.pop(result, None) is None:
                    return
            if (error := answer.exception()) is None:
                result.set_result(answer.result())
            else:
                result.set_exception(QsampleError(f"a Ray worker failed: {first_line(getattr(error, 'cause', error))}"))

        actor.load += 1
        actor.handle.draw.remote(*self._open[result]).future().add_done_callback(arrive)

"""Where ranks run. A rank takes its calls in order, and each call returns a handle at once."""

import os
import weakref
from collections.abc import Sequence
from concurrent import futures
from typing import Any, Protocol

from qsample.backends import cluster
from qsample.backends.split.rank import Rank, Work
from qsample.errors import QsampleError, first_line

PLACEMENT_SECONDS = 120


class Places(Protocol):
    hosts: list[str]  # by rank
    threads: int  # that each rank may use without crowding the others

    def call(self, rank: int, method: str, *arguments: Any) -> Any: ...

    def step(self, rank: int, work: Work, hidden: Any) -> tuple[Any, Any]:
        """Takes and gives handles. The hidden state goes from rank to rank, and not through this process."""

    def wait(self, handles: Sequence[Any]) -> list[Any]:
        """Raises as soon as any has failed, since the others may be waiting for that one."""

    def close(self) -> None: ...


class Threads:
    """Of this process, so that the export's check needs no cluster."""

    def __init__(self, count: int) -> None:
        self.hosts, self.threads = ["127.0.0.1"] * count, max(1, (os.cpu_count() or 1) // count)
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

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        self._ranks = []


class _RemoteRank(Rank):
    def host(self) -> str:
        import ray

        return ray.util.get_node_ip_address()


class Actors:
    """A process for each rank, on a Ray cluster. None is restarted, since its caches would be gone."""

    def __init__(self, count: int, address: str, uses_gpus: bool, needs_whole_gpus: bool) -> None:
        self._ray = ray = cluster.connect(address)
        machines = cluster.machines(ray)
        gpus = sum(int(machine.get("GPU", 0)) for machine in machines)
        if uses_gpus and gpus < (count if needs_whole_gpus else 1):
            raise QsampleError(f"the model has {count} ranks, and the cluster has {gpus} GPUs", field="ray")
        _, cpus, gpu_share = cluster.shares(machines, count, uses_gpus)
        self.threads = max(1, int(cpus))
        # No CPU is reserved: ranks take turns, and there may be more of them than cores.
        actor = ray.remote(_RemoteRank).options(num_cpus=0, num_gpus=gpu_share, scheduling_strategy="SPREAD")
        self._actors = [actor.remote() for _ in range(count)]
        self._steps = [each.step.options(num_returns=2) for each in self._actors]
        self.close = weakref.finalize(self, _kill, ray, self._actors)
        try:
            self.hosts = self.wait([each.host.remote() for each in self._actors], PLACEMENT_SECONDS)
        except BaseException:
            self.close()
            raise

    def call(self, rank: int, method: str, *arguments: Any) -> Any:
        return getattr(self._actors[rank], method).remote(*arguments)

    def step(self, rank: int, work: Work, hidden: Any) -> tuple[Any, Any]:
        return self._steps[rank].remote(work, hidden)

    def wait(self, handles: Sequence[Any], seconds: float | None = None) -> list[Any]:
        errors = self._ray.exceptions
        try:
            return self._ray.get(list(handles), timeout=seconds)
        except errors.GetTimeoutError:
            raise QsampleError(f"the cluster found no room for every rank in {seconds} s", field="ray") from None
        except errors.RayError as error:
            cause = error.cause if isinstance(error, errors.RayTaskError) else error
            if isinstance(cause, QsampleError):
                raise cause from None
            is_dead = isinstance(cause, errors.RayActorError)
            raise QsampleError("a rank's process died" if is_dead else f"a rank failed: {first_line(cause)}") from error


def _kill(ray: Any, actors: list[Any]) -> None:
    if ray.is_initialized():  # or they have gone with the cluster
        for actor in actors:
            ray.kill(actor)

"""A process for each rank, on a Ray cluster. None is restarted, since its caches would be gone."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from qsample.backends import forks
from qsample.backends.split import cluster
from qsample.backends.split.rank import Rank, Work
from qsample.errors import QsampleError, first_line

PLACEMENT_SECONDS = 120
PIN = 0.001  # of a machine's own resource: enough to place a rank there, and too little to keep another out


class Seat(NamedTuple):
    """Where Ray has put a rank."""

    machine: str  # Ray's id for it
    host: str
    gpus: list[str]


class _RemoteRank(Rank):
    def seat(self) -> Seat:
        import ray

        context = ray.get_runtime_context()
        return Seat(context.get_node_id(), ray.util.get_node_ip_address(), context.get_accelerator_ids()["GPU"])

    def see_gpus(self, gpus: list[str]) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)


def reservations(machines: list[dict[str, float]], count: int, shards: int, uses_gpus: bool) -> list[dict[str, float]]:
    """By stage, what each of its shards reserves. No CPU is: ranks take turns, and may outnumber the cores."""
    stages = range(count // shards)
    if uses_gpus:
        gpus = sum(int(machine.get("GPU", 0)) for machine in machines)
        if gpus < (count if shards > 1 else 1):
            raise QsampleError(f"the model has {count} ranks, and the cluster has {gpus} GPUs", field="ray")
        return [{"GPU": cluster.shares(machines, count, uses_gpus)[2]} for _ in stages]
    hosts = [machine for machine in machines if machine.get("CPU")] or machines
    names = [name for host in hosts for name in host if name.startswith("node:") and not name.startswith("node:__")]
    return [{names[stage % len(names)]: PIN} for stage in stages]


def visible_gpus(seat: Seat, stage: Sequence[Seat]) -> list[str]:
    """NCCL goes straight from one GPU to another only if the process sees both. A back end runs on the first."""
    beside = [gpu for other in stage if other.machine == seat.machine for gpu in other.gpus]
    return list(dict.fromkeys([*seat.gpus, *beside]))


class Actors:
    def __init__(self, count: int, shards: int, address: str, uses_gpus: bool) -> None:
        self._ray = ray = cluster.connect(address)
        self._actors: list[Any] = []
        self._groups: list[Any] = []
        self.close = forks.finalize(self, _remove, ray, self._groups)
        try:
            for reserved in reservations(cluster.machines(ray), count, shards, uses_gpus):
                self._start_stage(shards, reserved)
            seats = self._seats()
            for rank, seat in enumerate(seats if uses_gpus else ()):
                first = rank - rank % shards
                self.call(rank, "see_gpus", visible_gpus(seat, seats[first : first + shards]))
        except BaseException:
            self.close()
            raise
        self._steps = [each.step.options(num_returns=2) for each in self._actors]
        self.hosts, machines = [seat.host for seat in seats], [seat.machine for seat in seats]
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes()}
        self.threads = [max(1, cores[machine] // machines.count(machine)) for machine in machines]

    def _start_stage(self, shards: int, reserved: dict[str, float]) -> None:
        """Its shards exchange tensors twice a layer, so they are packed onto as few machines as can hold them."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._groups.append(group := self._ray.util.placement_group([reserved] * shards, strategy="PACK"))
        for shard in range(shards):
            place = PlacementGroupSchedulingStrategy(group, shard)
            options = {"num_cpus": 0, "num_gpus": reserved.get("GPU", 0), "scheduling_strategy": place}
            self._actors.append(self._ray.remote(_RemoteRank).options(**options).remote())

    def _seats(self) -> list[Seat]:
        try:
            return self._get([each.seat.remote() for each in self._actors], PLACEMENT_SECONDS)
        except TimeoutError:
            message = f"the cluster found no room for every rank in {PLACEMENT_SECONDS} s"
            raise QsampleError(message, field="ray") from None

    def call(self, rank: int, method: str, *arguments: Any) -> Any:
        return getattr(self._actors[rank], method).remote(*arguments)

    def step(self, rank: int, work: Work, hidden: Any) -> tuple[Any, Any]:
        return self._steps[rank].remote(work, hidden)

    def wait(self, handles: Sequence[Any]) -> list[Any]:
        return self._get(list(handles), None)

    def answer_within(self, seconds: float) -> bool:
        try:
            self._get([each.seat.remote() for each in self._actors], seconds)
        except TimeoutError:
            return False
        return True

    def _get(self, handles: list[Any], seconds: float | None) -> list[Any]:
        errors = self._ray.exceptions
        try:
            return self._ray.get(handles, timeout=seconds)
        except errors.GetTimeoutError:  # which is a TimeoutError too
            raise
        except errors.RayError as error:
            cause = error.cause if isinstance(error, errors.RayTaskError) else error
            if isinstance(cause, QsampleError):
                raise cause from None
            is_dead = isinstance(cause, errors.RayActorError)
            raise QsampleError("a rank's process died" if is_dead else f"a rank failed: {first_line(cause)}") from error


def _remove(ray: Any, groups: list[Any]) -> None:
    """Ray kills a group's actors with it."""
    if ray.is_initialized():  # or they have gone with the cluster
        for group in groups:
            ray.util.remove_placement_group(group)

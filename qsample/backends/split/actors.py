"""Run each rank in a process on a Ray cluster. A dead rank is not restarted, since its caches would be gone."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from qsample.backends import forks
from qsample.backends.split import cluster
from qsample.backends.split.rank import Rank, Work
from qsample.errors import QsampleError, first_line

PLACEMENT_SECONDS = 120
PIN = 0.001  # a share of a machine's own resource that places a rank there without keeping other ranks out


class Seat(NamedTuple):
    """Where Ray has put a rank."""

    machine: str  # Ray's node id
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
    """What a shard of each stage reserves. CPUs are not reserved: ranks take turns, and may outnumber the cores."""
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
    """A rank's own GPU, then its stage's others on that machine: NCCL copies directly only between visible GPUs."""
    beside = [gpu for other in stage if other.machine == seat.machine for gpu in other.gpus]
    return list(dict.fromkeys([*seat.gpus, *beside]))


class Actors:
    """Ranks as Ray actors. The attributes and methods are those of `places.Threads`."""

    def __init__(self, count: int, shards: int, address: str, uses_gpus: bool) -> None:
        self._ray = ray = cluster.connect(address)
        self._actors: list[Any] = []
        self._groups: list[Any] = []
        self.close = forks.finalize(self, _remove, ray, self._groups)
        try:
            for reserved in reservations(cluster.machines(ray), count, shards, uses_gpus):
                self._start_stage(shards, reserved)
            if not (seats := self._seats(PLACEMENT_SECONDS)):
                raise QsampleError(f"the cluster found no room for every rank in {PLACEMENT_SECONDS} s", field="ray")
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
        """Start a stage's shards on as few machines as can hold them, since they exchange tensors twice a layer."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._groups.append(group := self._ray.util.placement_group([reserved] * shards, strategy="PACK"))
        for shard in range(shards):
            place = PlacementGroupSchedulingStrategy(group, shard)
            options = {"num_cpus": 0, "num_gpus": reserved.get("GPU", 0), "scheduling_strategy": place}
            self._actors.append(self._ray.remote(_RemoteRank).options(**options).remote())

    def _seats(self, seconds: float) -> list[Seat]:
        """Ask every rank where it is. The list is empty unless all answer within `seconds`."""
        try:
            return self.wait([each.seat.remote() for each in self._actors], seconds)
        except TimeoutError:
            return []

    def call(self, rank: int, method: str, *arguments: Any) -> Any:
        return getattr(self._actors[rank], method).remote(*arguments)

    def step(self, rank: int, work: Work, hidden: Any) -> tuple[Any, Any]:
        return self._steps[rank].remote(work, hidden)

    def answer_within(self, seconds: float) -> bool:
        return bool(self._seats(seconds))

    def wait(self, handles: Sequence[Any], seconds: float | None = None) -> list[Any]:
        errors = self._ray.exceptions
        try:
            return self._ray.get(list(handles), timeout=seconds)
        except errors.GetTimeoutError:  # it is both a RayError and a TimeoutError
            raise
        except errors.RayError as error:
            cause = error.cause if isinstance(error, errors.RayTaskError) else error
            if isinstance(cause, QsampleError):
                raise cause from None
            is_dead = isinstance(cause, errors.RayActorError)
            raise QsampleError("a rank's process died" if is_dead else f"a rank failed: {first_line(cause)}") from error


def _remove(ray: Any, groups: list[Any]) -> None:
    """Remove the placement groups, which makes Ray kill their actors."""
    if ray.is_initialized():  # otherwise the groups have ended with the cluster
        for group in groups:
            ray.util.remove_placement_group(group)

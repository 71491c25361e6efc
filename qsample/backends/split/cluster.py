"""Reach a Ray cluster, or start one on loopback, and share out its machines."""

import atexit
import ctypes
import logging
import math
import os
import sys
from typing import Any

from qsample.backends import forks
from qsample.backends.split import local_cluster
from qsample.errors import QsampleError, first_line

LOCAL = "local"  # the address at which Ray starts a new cluster
_connected_by: set[int] = set()  # the id of the process that connected, by which a forked child knows its parent did


def machines(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def shares(machines: list[dict[str, float]], workers: int | None, uses_gpus: bool) -> tuple[int, float, float]:
    """How many workers to start, and the CPUs and GPUs that each reserves. No worker can span two GPUs or machines."""
    gpus = sum(int(machine.get("GPU", 0)) for machine in machines) if uses_gpus else 0
    hosts = [machine for machine in machines if machine.get("GPU" if gpus else "CPU")]
    places = gpus or max(1, len(hosts))
    workers = workers or places
    in_each = math.ceil(workers / places)
    cpus = min((host.get("CPU", 0) / (in_each * (host["GPU"] if gpus else 1)) for host in hosts), default=0)
    return workers, _rounded_down(cpus), _rounded_down(1 / in_each) if gpus else 0


def _rounded_down(share: float) -> float:
    return math.floor(share * 10_000) / 10_000  # Ray counts resources in ten-thousandths


def connect(address: str) -> Any:
    """Connect to the cluster at `address` and return the module `ray`. A process keeps its first connection."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # read at import: it keeps Ray on loopback
    try:
        import ray
    except ImportError as error:
        raise QsampleError("--ray and split models need Ray: install the extra `ray`") from error
    if _connected_by - {os.getpid()}:
        raise QsampleError(f"this process was forked from one that uses Ray, and so cannot. {forks.ADVICE}")
    if not _connected_by and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _leave_to_the_parent(ray))
    _connected_by.add(os.getpid())
    if ray.is_initialized():
        return ray
    quietly: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            local_cluster.start(ray, **quietly)
        else:
            ray.init(address, **quietly)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise QsampleError(f"cannot reach Ray at {address}: {first_line(error)}") from error
    return ray


def _leave_to_the_parent(ray: Any) -> None:
    """Keep a forked child's exit from ending its parent's job, and from closing connections that have no threads."""
    atexit.unregister(ray.shutdown)
    forks.never_free(ray._private.state.state, ray._private.worker.global_worker, ray._private.worker._global_node)
    if sys.platform == "linux":  # once Python has finished, end with its status, ahead of Ray's destructors in C++
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)

"""Reach a Ray cluster, or start one on loopback, and share out its machines."""

import logging
import math
import os
from typing import Any
from unittest import mock

from qsample.errors import QsampleError, first_line

LOCAL = "local"
ON_NVIDIA = ("tensorrt", "onnxruntime-cuda", "onnxruntime-tensorrt", "torch-cuda")  # back ends


def machines(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def shares(machines: list[dict[str, float]], workers: int | None, uses_gpus: bool) -> tuple[int, float, float]:
    """The workers, and the CPUs and GPUs to ask for each so that all are placed: none can span two GPUs or machines."""
    gpus = sum(int(machine.get("GPU", 0)) for machine in machines) if uses_gpus else 0
    hosts = [machine for machine in machines if machine.get("GPU" if gpus else "CPU")]
    places = gpus or max(1, len(hosts))
    workers = workers or places
    in_each = math.ceil(workers / places)
    cpus = min((host.get("CPU", 0) / (in_each * (host["GPU"] if gpus else 1)) for host in hosts), default=0)
    return workers, _rounded_down(cpus), _rounded_down(1 / in_each) if gpus else 0


def _rounded_down(share: float) -> float:
    return math.floor(share * 10_000) / 10_000  # Ray's precision


def connect(address: str) -> Any:
    """A process has one cluster. If it has connected already, that is the one."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
    try:
        import ray
    except ImportError as error:
        raise QsampleError("--ray and split models need Ray: install the extra `ray`") from error
    if ray.is_initialized():
        return ray
    quietly: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            # With no dashboard, Ray 2.61's API server only gathers usage. It asks the cloud providers' metadata
            # addresses where it is running even when reporting is off, so it is not started.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(address, include_dashboard=False, object_store_memory=1 << 28, **quietly)
        else:
            ray.init(address, **quietly)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise QsampleError(f"cannot reach Ray at {address}: {first_line(error)}") from error
    return ray

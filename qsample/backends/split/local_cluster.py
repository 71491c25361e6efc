"""A Ray cluster of this machine alone. It listens on loopback, and ends with this process, however that ends."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest import mock

SETTINGS = {  # environment variables for the cluster's processes, unless the user has set them
    "NCCL_SOCKET_IFNAME": "lo",  # by default NCCL prefers any interface to loopback
    "RAY_worker_niceness": "0",  # by default Ray lowers its workers' priority by 15, and other programs starve them
}
_lifelines: list[int] = []  # the writing end of the reaper's pipe


def start(ray: Any, **options: Any) -> None:
    with ExitStack() as changes:
        for name in SETTINGS.keys() - os.environ.keys():
            os.environ[name] = SETTINGS[name]
            changes.callback(os.environ.pop, name)
        # With no dashboard, Ray 2.61's API server only gathers usage. It asks the cloud providers' metadata
        # addresses where it is running even when reporting is off, so it is not started.
        changes.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        # Nothing here scales the cluster or prints its logs, and each of these processes takes a second to start.
        changes.enter_context(mock.patch("ray._private.node.Node.start_monitor"))
        changes.enter_context(mock.patch("ray._private.node.Node.start_log_monitor"))
        if sys.platform == "linux":
            # Ray 2.61 has Linux kill its processes when the thread that started them ends, which may be too early,
            # and which misses the agents that they start. So they join the reaper's process group instead.
            join = partial(os.setpgid, 0, _reaper().pid)
            changes.enter_context(mock.patch("ray._private.utils.set_kill_on_parent_death_linux", join))
        ray.init("local", include_dashboard=False, object_store_memory=1 << 28, **options)


@cache
def _reaper() -> "subprocess.Popen[bytes]":
    """Start a shell that leads a process group, and kills that group when its pipe from this process closes."""
    reading, writing = os.pipe()
    _lifelines.append(writing)
    os.register_at_fork(after_in_child=_let_go)
    with open(reading, "rb") as pipe:
        return subprocess.Popen("read line; kill -KILL 0", shell=True, stdin=pipe, process_group=0)


def _let_go() -> None:
    """Close the reaper's pipe in a forked child, which would otherwise keep its parent's cluster alive."""
    while _lifelines:
        os.close(_lifelines.pop())

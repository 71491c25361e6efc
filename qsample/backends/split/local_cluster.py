"""A Ray cluster of this machine alone. It listens on loopback, and ends with this process, however that ends."""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest import mock

ADDRESS = "local"
SETTINGS = {  # for the cluster's processes, unless the user has said otherwise
    "NCCL_SOCKET_IFNAME": "lo",  # left alone, it prefers any other interface
    "RAY_worker_niceness": "0",  # Ray would add 15 to the caller's, and any other program would starve the workers
}
_lifelines: list[int] = []  # the writing end of the reaper's pipe


def prepare() -> None:
    """Call it before Ray is imported. On any system, this keeps Ray on loopback."""
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


def start(ray: Any, **options: Any) -> None:
    with ExitStack() as changes:
        for name in SETTINGS.keys() - os.environ.keys():
            os.environ[name] = SETTINGS[name]
            changes.callback(os.environ.pop, name)
        # With no dashboard, Ray 2.61's API server only gathers usage. It asks the cloud providers' metadata
        # addresses where it is running even when reporting is off, so it is not started.
        changes.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        if sys.platform == "linux":
            # There Ray 2.61 has the kernel kill its processes when the thread that started them ends, which may be
            # long before this process does, and misses the agents that they start. They join the reaper instead.
            join = partial(os.setpgid, 0, _reaper().pid)
            changes.enter_context(mock.patch("ray._private.utils.set_kill_on_parent_death_linux", join))
        ray.init(ADDRESS, include_dashboard=False, object_store_memory=1 << 28, **options)


@cache
def _reaper() -> "subprocess.Popen[bytes]":
    """It leads a process group, and kills the whole of it once this process is gone, and its pipe with it."""
    reading, writing = os.pipe()
    _lifelines.append(writing)
    os.register_at_fork(after_in_child=_let_go)
    with open(reading, "rb") as pipe:
        return subprocess.Popen("read line; kill -KILL 0", shell=True, stdin=pipe, process_group=0)


def _let_go() -> None:
    """A forked child does not keep its parent's cluster alive."""
    while _lifelines:
        os.close(_lifelines.pop())

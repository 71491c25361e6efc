import os

import pytest


@pytest.fixture(autouse=True)
def every_core():
    """The kernels use no more threads than the process has cores, and an xdist worker has one."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    yield
    os.sched_setaffinity(0, own)

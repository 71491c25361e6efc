import itertools
import os

import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings

import qsample
from tests import checkpoints

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give each xdist worker a core of its own. Thread pools that spin are many times slower when they share one."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(config.workerinput["workerid"][2:]) % len(cores)]})
        torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def shared(request, tmp_path_factory):
    """A folder for the whole run, which the workers share."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if hasattr(request.config, "workerinput") else base
    os.environ["QSAMPLE_CACHE"] = str(base / "cache")
    return base


def once_a_run(shared, kind, build):
    def make(name, **options):
        folder = shared / "-".join(map(str, [kind, name, *itertools.chain(*sorted(options.items()))]))
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                build(name, folder, **options)
        return folder

    return make


@pytest.fixture(scope="session")
def sampler_bundle(shared):
    return once_a_run(shared, "sampler", qsample.export_sampler)


@pytest.fixture(scope="session")
def checkpoint(shared):
    return once_a_run(shared, "checkpoint", checkpoints.save)


@pytest.fixture(scope="session")
def bundle(shared, checkpoint):
    """Each tiny model is exported once a run. Copy it before changing it."""
    return once_a_run(
        shared, "bundle", lambda name, *rest, **options: qsample.export(checkpoint(name), *rest, **options)
    )


@pytest.fixture(scope="session")
def llm(bundle):
    return qsample.LLM(bundle("llama"), slots=8)


@pytest.fixture(scope="session")
def smollm2(shared):
    """The real checkpoint, exported on first use as `--model smollm2` does it."""
    from qsample.runtime.locate import locate

    return locate("smollm2").path

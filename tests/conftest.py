import functools
import gc
import itertools
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from filelock import FileLock, Timeout
from hypothesis import HealthCheck, settings

import qsample
from qsample.exporter import trace
from tests import checkpoints, traces
from tests.images import models as vision_models

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def shared_folder(config):
    """For the whole run, which the workers share. Runs of one commit can share `QSAMPLE_TEST_SHARED`."""
    return Path(os.environ.get("QSAMPLE_TEST_SHARED") or Path(config.option.basetemp).parent)


def pytest_configure(config):
    """Give each xdist worker a core of its own. Thread pools that spin are many times slower when they share one."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        torch.set_num_threads(1)
        for core in sorted(os.sched_getaffinity(0)):  # by a lock, since several runs may be under way
            lock = FileLock(shared_folder(config) / f"core-{core}.lock", blocking=False)
            with suppress(Timeout):
                lock.acquire()
                config.add_cleanup(lock.release)
                os.sched_setaffinity(0, {core})
                break


@pytest.fixture(scope="session", autouse=True)
def shared(request, tmp_path_factory):
    is_alone = not hasattr(request.config, "workerinput") and "QSAMPLE_TEST_SHARED" not in os.environ
    base = tmp_path_factory.getbasetemp() if is_alone else shared_folder(request.config)
    os.environ["QSAMPLE_CACHE"] = str(base / "cache")
    os.environ["XDG_STATE_HOME"] = str(base / "state")  # where an export notes its checkpoint's folder
    return base


@pytest.fixture(scope="session", autouse=True)
def shared_traces(shared):
    trace.trace = traces.sharing(trace.trace, shared / "traces")


@pytest.fixture(scope="session", autouse=True)
def one_table_of_operators():
    """torch would parse the source of all its translations again for each export, which takes a tenth of one."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


@pytest.fixture(scope="session", autouse=True)
def interruptible_children():
    """A shell's background job ignores Ctrl-C, and so would the commands that tests start and then interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def lasting_objects():
    """Spare the collector the millions of objects that the imports made, and that torch keeps from each trace."""
    gc.collect()
    gc.freeze()


def once_a_run(shared, kind, build):
    def make(name, **options):
        folder = shared / "-".join(map(str, [kind, name, *itertools.chain(*sorted(options.items()))]))
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                build(name, folder, **options)
        return folder

    return make


@pytest.fixture(scope="session")
def adapters(shared, checkpoint):
    """The folders of four adapters for the tiny Llama, by name."""
    from tests.adapters import SETTINGS, save_adapter

    make = once_a_run(shared, "adapter", lambda name, to: save_adapter(checkpoint("llama"), to, **SETTINGS[name]))
    return {name: make(name) for name in SETTINGS}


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
def vision_checkpoint(shared):
    return once_a_run(shared, "vision-checkpoint", vision_models.save)


@pytest.fixture(scope="session")
def vision_bundle(shared, vision_checkpoint):
    return once_a_run(
        shared, "vision", lambda name, *rest, **options: qsample.export(vision_checkpoint(name), *rest, **options)
    )


@pytest.fixture(scope="session")
def llm(bundle):
    return qsample.LLM(bundle("llama"), slots=8)


@pytest.fixture(scope="session")
def smollm2(shared):
    """The real checkpoint, exported on first use as `--model smollm2` does it."""
    from qsample.store.locate import locate

    return locate("smollm2").path


@pytest.fixture(scope="session")
def smollm2_in_int8(shared):
    make = once_a_run(shared, "real", qsample.export)
    return make("smollm2", quantize="int8", target="onnxruntime", speculative_tokens=4)

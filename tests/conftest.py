import functools
import os

import pytest
from hypothesis import HealthCheck, settings

import qsample
from tests import checkpoints

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["QSAMPLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def sampler_bundle(tmp_path_factory):
    @functools.cache
    def make(vocab, **options):
        return qsample.export_sampler(vocab, tmp_path_factory.mktemp(f"sampler{vocab}"), **options)

    return make


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(name):
        return checkpoints.save(name, tmp_path_factory.mktemp(name))

    return make


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """Each tiny model is exported once a run. Copy it before changing it."""

    @functools.cache
    def make(name, **options):
        return qsample.export(checkpoint(name), tmp_path_factory.mktemp(f"{name}-bundle"), **options)

    return make


@pytest.fixture(scope="session")
def llm(bundle):
    return qsample.LLM(bundle("llama"), slots=8)


@pytest.fixture(scope="session")
def smollm2(_private_cache):
    """The real checkpoint, exported on first use as `--model smollm2` does it."""
    from qsample.runtime.locate import locate

    return locate("smollm2").path

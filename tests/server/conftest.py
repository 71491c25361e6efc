import pytest

from tests.server.process import official_client, serving


@pytest.fixture(scope="session")
def server(bundle):
    flags = ["--slots", 4, "--threads", 1, "--max-queue", 124, "--max-body-bytes", 50_000]
    with serving(bundle("llama"), *flags, key="sesame") as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with official_client(server) as client:
        yield client

import openai
import pytest

from tests.server.process import DEADLINE, serving


@pytest.fixture(scope="session")
def server(bundle):
    flags = ["--slots", 4, "--threads", 1, "--max-queue", 124, "--max-body-bytes", 50_000]
    with serving(bundle("llama"), *flags, key="sesame") as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{server.port}/v1",
        api_key=server.key,
        max_retries=0,
        timeout=DEADLINE,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client

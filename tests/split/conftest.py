import pytest

from qsample.backends.split import backend, places


@pytest.fixture(scope="session")
def staged(bundle):
    return bundle("llama", pipeline_parallel=3, target="onnxruntime")


@pytest.fixture(scope="session")
def both_ways(bundle):
    return bundle("llama", pipeline_parallel=2, tensor_parallel=2, speculative_tokens=4, target="onnxruntime")


@pytest.fixture
def on_threads(monkeypatch):
    """The real ranks and collectives, without the seconds that Ray takes to start them."""
    monkeypatch.setattr(backend, "Actors", lambda count, *_: places.Threads(count))

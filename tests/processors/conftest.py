import pytest

from tests.processors.cases import EVERYTHING, VOCAB


@pytest.fixture(scope="session")
def with_everything(sampler_bundle):
    return sampler_bundle(VOCAB, processors=EVERYTHING, return_probs=True)


@pytest.fixture(scope="session")
def model_with_everything(bundle):
    return bundle("llama", processors=EVERYTHING, speculative_tokens=4)

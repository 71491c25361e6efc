import functools

import pytest

from tests.sdk import builds


@pytest.fixture(scope="session")
def built(shared):
    """A build of the C library: "release", "onnxruntime", "address" (which has ONNX Runtime too) or "thread".

    Its tests need the marker `system`.
    """
    return functools.cache(functools.partial(builds.build, shared))

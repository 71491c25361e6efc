import functools

import pytest

from tests.sdk import builds


@pytest.fixture(scope="session")
def built(shared):
    """A build of the C library: "release", "onnxruntime", "address" (which has ONNX Runtime too) or "thread".

    For other systems there are "arm", "windows" and "macos". The first two run under qemu and Wine.
    Its tests need the marker `system`.
    """
    return functools.cache(functools.partial(builds.build, shared))

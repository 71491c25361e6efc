import pytest

from tests.sdk.js.scripts import script, write_package


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    return write_package(tmp_path_factory.mktemp("package"))


@pytest.fixture(scope="module")
def node(package):
    with script("in_node.mjs", package) as call:
        yield call

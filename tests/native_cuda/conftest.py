import zlib

import pytest

from tests.checkpoints import FAMILIES
from tests.gpu import needs_gpu, require
from tests.gpu_bundles import working_ahead
from tests.native_cuda.bundles import QUANTIZED
from tests.native_cuda.emulator import emulated_gpu


@pytest.fixture
def emulator(request, shared):
    """Each test has an order of threads of its own, which is the same in every run."""
    with emulated_gpu(shared / "emulator", seed=zlib.crc32(request.node.name.encode())) as machine:
        yield machine


@pytest.fixture(scope="package")
def exporting_ahead(shared):
    wanted = [("native-cuda", family, options) for family in FAMILIES for options in ({}, *QUANTIZED.values())]
    with working_ahead(shared, wanted):
        yield


@pytest.fixture(params=[pytest.param("emulator", marks=pytest.mark.emulator), pytest.param("device", marks=needs_gpu)])
def gpu(request):
    """Makes `native-cuda` work, on the emulator or on a real GPU."""
    if request.param == "device":
        require("native-cuda")
        request.getfixturevalue("exporting_ahead")
    else:
        request.getfixturevalue("emulator")

"""An emulated GPU behind stand-ins for the CUDA driver and NVRTC, so that the real back end runs with no GPU."""

import gc
import sys
from contextlib import contextmanager

import pytest

from qsample.backends.cuda.driver import Driver
from qsample.backends.native_cuda import requirements
from tests.native_cuda.emulator import driver, nvrtc


@contextmanager
def emulated_gpu(folder, seed=0):
    """`folder` keeps what is compiled, and `seed` decides the order of threads and blocks."""
    machine = driver.Machine(folder, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cuda.bindings.driver", driver.Driver(machine))
        patch.setitem(sys.modules, "cuda.bindings.nvrtc", nvrtc.Nvrtc(folder))
        patch.setattr(Driver, "started_by", None)
        patch.setattr(requirements, "has_a_driver", lambda: True)
        try:
            yield machine
        finally:
            gc.collect()
            machine.close()

"""The emulator catches each kind of fault that the other tests count on it for."""

import numpy as np
import pytest

from qsample import QsampleError
from qsample.backends.native_cuda import compiler
from qsample.backends.native_cuda.gpu import Gpu
from qsample.backends.native_cuda.launches import Call, Launch
from tests.native_cuda.emulator import emulated_gpu

pytestmark = pytest.mark.emulator
FAULTS = {
    "heap-buffer-overflow": "wait_for_inputs(); of.out[threadIdx.x + 1] = 0;",
    "misaligned address": "wait_for_inputs(); *(float2 *)(of.out + 1) = {};",
    "use-after-poison": "float early = of.out[0]; wait_for_inputs(); of.out[1] = early;",
    "ended without waiting": "of.out = nullptr;",
    "wait for others that never come": "wait_for_inputs(); if (threadIdx.x) *of.out = sum_of_group(1);",
}


def run(monkeypatch, body, launches=1):
    text = f'#include "rows.cuh"\ntemplate <class Op> DEVICE void odd([[maybe_unused]] Row of) {{ {body} }}'
    headers = compiler.headers() | {"kernels.cuh": text.encode()}
    monkeypatch.setattr(compiler, "headers", lambda: headers)
    gpu = Gpu()
    with gpu.current():
        out = gpu.buffer(4, 64)
        gpu.replay(gpu.graph_of([Launch([Call("odd", {}, {"out": out})], (1, 1), 64)] * launches))
        return gpu.read(out.address, (64,), np.float32)


@pytest.mark.parametrize("report", FAULTS)
def test_a_fault_is_a_lost_gpu(capfd, shared, monkeypatch, report):
    with emulated_gpu(shared / "emulator"), pytest.raises(QsampleError, match="the GPU is lost"):
        run(monkeypatch, FAULTS[report], launches=200)
    assert report in capfd.readouterr().err


def test_a_missing_barrier_shows(emulator, monkeypatch):
    body = "SHARED(float, x, 64); wait_for_inputs(); x[threadIdx.x] = 1; {} of.out[threadIdx.x] = x[63 - threadIdx.x];"
    with monkeypatch.context() as patch:
        assert 0 < np.isnan(run(patch, body.format(""))).sum() < 64
    assert run(monkeypatch, body.format("__syncthreads();")).tolist() == [1] * 64

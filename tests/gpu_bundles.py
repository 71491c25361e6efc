"""The bundles and plans of the GPU tests. Making them takes far longer than running them, so spare cores work ahead."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch

import qsample
from qsample.backends.tensorrt import plan
from qsample.bundle import Bundle
from qsample.bundle.manifest import DENSE
from qsample.exporter import trace
from qsample.staging import staged_file
from tests import checkpoints, gpu, traces
from tests.conftest import once_a_run

MAX_WORKERS = 12  # each takes about a gigabyte


def bundle_for(shared, backend, name, **options):
    """A bundle as `backend` needs it, or a skip if a library is absent. `name` is a family or a vocabulary size."""
    gpu.require(backend)
    if isinstance(name, int):
        source = once_a_run(shared, "sampler", qsample.export_sampler)(name, **options)
    else:
        checkpoint = once_a_run(shared, "checkpoint", checkpoints.save)(name)
        export = once_a_run(shared, "bundle", lambda _, folder, **given: qsample.export(checkpoint, folder, **given))
        source = export(name, **options)
    return once_a_run(shared, "compiled", _compile)(source.name) if backend == "tensorrt" else source


def _compile(name, folder):
    """Copy the bundle `name` and build its plans. Equal dense graphs, which hold no weights, share one build."""
    shared, run_builder = folder.parent, plan._run_builder

    def build(trt, bundle, graph, target, *rest):
        if bundle.manifest.graph_details[graph].purpose != DENSE:
            return run_builder(trt, bundle, graph, target, *rest)

        def build_dense(_, path):
            with staged_file(path) as partial:
                run_builder(trt, bundle, graph, partial, *rest)

        checksum = bundle.manifest.files[bundle.graph(graph).name].xxh3_128
        return shutil.copyfile(once_a_run(shared, "dense-plan", build_dense)(checksum), target)

    try:
        with mock.patch.object(plan, "_run_builder", build):
            plan.compile_bundle(Bundle(shutil.copytree(shared / name, folder)))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # or the next caller would take it for done
        raise


@contextmanager
def working_ahead(shared, wanted):
    """Call `bundle_for` in other processes, with each (back end, name, options) of `wanted`.

    A test that comes to a bundle waits for its lock, or else makes it. So a failure here is met again by its test.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if cores == 1:  # as for a worker of xdist
        yield
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    pool = ProcessPoolExecutor(min(cores - 1, MAX_WORKERS), context, _start_worker, (shared,))
    try:
        for backend, name, options in wanted:
            if not gpu.absent_libraries(backend):
                pool.submit(bundle_for, shared, backend, name, **options)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(shared):
    torch.set_num_threads(1)
    trace.trace = traces.sharing(trace.trace, shared / "traces")

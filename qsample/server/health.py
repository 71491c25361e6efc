"""The check behind `/health`, which fails with a 503 while the engine cannot serve."""

import asyncio
import time
from contextlib import suppress

from qsample.errors import QsampleError
from qsample.params import SamplingParams
from qsample.runtime.runner import Runner
from qsample.server.errors import ApiError

STUCK = 120  # seconds after which an engine step counts as stuck
PROBE_SECONDS = 5


async def check_health(runner: Runner) -> None:
    worker = runner.worker
    began = worker.step_began
    if began is not None and time.monotonic() - began > STUCK:
        raise ApiError(503, f"the engine has been in one step for over {STUCK} seconds")
    if runner.manifest.ranks and began is None:  # while the engine is idle, no step would reveal a dead rank
        try:
            await asyncio.to_thread(worker.engine.batch.backend.check_idle, PROBE_SECONDS)
        except QsampleError as error:
            worker.has_failed = True
            raise ApiError(503, str(error)) from error
    if worker.has_failed and began is None:  # probe it, since a load balancer sends a failed server no requests
        with (
            suppress(QsampleError, TimeoutError),
            runner.running(runner.jobs([0], SamplingParams(max_tokens=1))) as jobs,
        ):
            await asyncio.wait_for(asyncio.wrap_future(jobs[0].result), PROBE_SECONDS)
            return
    if worker.has_failed:
        raise ApiError(503, "the back end failed in its latest step")

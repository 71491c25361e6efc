"""The life of a request to generate: read, queue, prepare, run, reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Send

from qsample.errors import QsampleError
from qsample.runtime.callers import remote_caller
from qsample.runtime.logprobs import check_reply_size
from qsample.runtime.runner import Runner
from qsample.runtime.worker import Job
from qsample.server import body
from qsample.server.chat_request import ChatRequest
from qsample.server.endpoint import Endpoints
from qsample.server.errors import ApiError
from qsample.server.limits import Limits
from qsample.server.metrics import Metrics
from qsample.server.relay import Collector, Delta, Relay
from qsample.server.replies import Reply
from qsample.server.requests import ApiRequest, CompletionRequest, check_model
from qsample.server.responses_reply import ResponsesReply
from qsample.server.responses_request import ResponsesRequest

# By route: the request's shape, and what writes its reply.
ENDPOINTS: dict[str, tuple[type[ApiRequest], Callable[..., Reply | ResponsesReply]]] = {
    "/v1/completions": (CompletionRequest, Reply),
    "/v1/chat/completions": (ChatRequest, Reply),
    "/v1/responses": (ResponsesRequest, ResponsesReply),
}
THREADS = 64  # for preparing requests; most of these threads only wait for a slow template or grammar
Result = TypeVar("Result")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Generation(Endpoints):
    paths = ENDPOINTS

    def __init__(self, runner: Runner, name: str, limits: Limits, metrics: Metrics) -> None:
        super().__init__(runner, name, limits, metrics)
        self._relay = Relay(runner.worker, runner.slots, limits.max_queue, metrics)
        self._threads = ThreadPoolExecutor(THREADS)
        self._spelling = runner.preparation.spelling
        with suppress(QsampleError):  # then the first request with a grammar is told why
            runner.preparation.compiler  # noqa: B018 (building it holds the GIL, so do that before any stream is running)

    async def _answer(self, http: Request, send: Send, endpoint: str) -> int:
        arrival = time.monotonic()
        data = await body.read(http, self._limits.max_body_bytes)
        request = await self._off_the_loop(self._parse, data, endpoint)
        with self._relay.admit(request.slots) as collector:
            gone = asyncio.ensure_future(http.receive())  # after the body, only a disconnect can come
            gone.add_done_callback(lambda _: collector.changed.set())
            try:
                jobs = await self._off_the_loop(self._prepare, request)
                self._metrics.prompt_tokens.inc(sum(job.request.prompt_length for job in jobs[:: request.params.n]))
                self._relay.submit(collector, jobs, request.stream, arrival)
                reply = ENDPOINTS[endpoint][1](request, jobs, self._spelling)
                updates = _updates(collector, jobs, gone)
                if request.stream:
                    chunks = (await self._write(request, b"".join, map(reply.chunk, each)) async for each in updates)
                    return await _stream(reply, chunks, send)
                async for _ in updates:
                    pass
            finally:
                gone.cancel()
        content = await self._write(request, reply.whole)
        await Response(content, media_type="application/json")(http.scope, http.receive, send)
        return 200

    async def _write(self, request: ApiRequest, write: Callable[..., bytes], *arguments: Any) -> bytes:
        """Call `write`, on another thread if the reply has log-probabilities, which would hold up the event loop."""
        is_small = request.params.logprobs is request.params.prompt_logprobs is None
        return write(*arguments) if is_small else await self._off_the_loop(write, *arguments)

    async def _off_the_loop(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def _parse(self, data: bytearray, endpoint: str) -> ApiRequest:
        fields = body.parse(data)
        check_model(model := fields.get("model"), self._name, *self._runner.adapters)
        if model != self._name:
            if fields.get("adapter") not in (None, model):
                raise ApiError(400, "model and adapter disagree", "adapter")
            fields["adapter"] = model
        return ENDPOINTS[endpoint][0].read(fields)

    def _prepare(self, request: ApiRequest) -> list[Job]:
        caller = remote_caller(request.cache_salt, request.prompt_cache_key, self._limits.share_prefixes)
        jobs, preparation = [], self._runner.preparation
        context = min(preparation.manifest.max_context, self._runner.worker.engine.longest)
        try:
            for prompt in request.encode(preparation, context):
                jobs += self._runner.jobs(request.truncated(prompt, preparation), request.params, caller)
                if jobs[-1].request.failure is not None:  # a grammar that does not compile
                    raise jobs[-1].request.failure
            for job in jobs if request.wants_no_tokens else ():
                job.request.max_length = job.request.prompt_length
                job.request.finish_reason = None if job.request.lacks_scores else "length"
            check_reply_size([job.request for job in jobs])
        except QsampleError as error:
            raise request.refusal(error) from None
        return jobs


async def _updates(collector: Collector, jobs: list[Job], gone: asyncio.Future) -> AsyncIterator[list[Delta]]:
    """Yield the choices' new output until all have ended. Raises if one fails, or if the caller leaves."""
    unfinished = len(jobs)
    while unfinished:
        await collector.changed.wait()
        if gone.done():
            raise ClientDisconnect
        deltas = collector.take()
        for delta in deltas:
            if delta.finish_reason == "error":
                raise _failure(jobs[delta.index])
            if delta.finish_reason is not None:
                unfinished -= 1
        if deltas:
            yield deltas
        if collector.deltas:
            await asyncio.sleep(0)  # neither a set event nor a free socket lets another task run


def _failure(job: Job) -> ApiError:
    """Return a failed job's error: 500 if the model or the back end failed, 400 if the request's constraints did."""
    back_end_error = job.result.exception()
    if back_end_error is not None:
        return ApiError(500, str(back_end_error))
    failure = job.request.failure
    is_the_models = failure is not None and failure.code == "invalid_logits"
    return ApiError(500 if is_the_models else 400, str(failure), code="generation_failed")


async def _stream(reply: Reply | ResponsesReply, chunks: AsyncIterator[bytes], send: Send) -> int:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await send({"type": "http.response.body", "body": reply.opening(), "more_body": True})
    try:
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        status, ending = 200, reply.closing()
    except ApiError as error:
        status, ending = error.status, reply.failure(error)
    await send({"type": "http.response.body", "body": ending})
    return status

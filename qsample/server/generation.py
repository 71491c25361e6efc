"""The life of a request to generate: read, queue, prepare, run, reply."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qsample.errors import QsampleError
from qsample.params import grammar_field
from qsample.runtime.batch import FAILURES
from qsample.runtime.runner import Runner
from qsample.runtime.worker import Job
from qsample.server import body
from qsample.server.errors import ApiError
from qsample.server.fields import Order, read_order, refusal
from qsample.server.limits import Limits
from qsample.server.metrics import Metrics
from qsample.server.relay import News, Relay, Ticket
from qsample.server.replies import Reply, event
from qsample.server.spelling import Spelling
from qsample.signature import Status

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GONE = 499  # nginx's status for a caller who left; it is counted and never sent
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Generation:
    """Both endpoints, as plain ASGI: a framework's streaming response adds work to every chunk."""

    def __init__(self, runner: Runner, name: str, limits: Limits, metrics: Metrics) -> None:
        self._runner, self._name, self._limits, self._metrics = runner, name, limits, metrics
        self._relay = Relay(runner.worker, runner.slots + limits.max_queue, metrics)
        self._spelling = Spelling(runner.needs_tokenizer())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, status = CHAT if scope["path"].endswith(CHAT) else TEXT, 500
        try:
            status = await self._answer(Request(scope, receive), send, chat=endpoint == CHAT)
        except ClientDisconnect:
            status = GONE
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        finally:
            self._metrics.requests.labels(endpoint, status).inc()

    async def _answer(self, request: Request, send: Send, chat: bool) -> int:
        arrival = time.monotonic()
        data = await body.read(request, self._limits.max_body_bytes)
        order = await asyncio.to_thread(lambda: read_order(body.parse(data), chat, self._name))
        with self._relay.ticket(order.slots) as ticket:
            gone = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
            gone.add_done_callback(lambda _: ticket.changed.set())
            try:
                jobs = await asyncio.to_thread(self._prepare, order)
                self._metrics.prompt_tokens.inc(sum(job.request.prompt_length for job in jobs[:: order.params.n]))
                self._relay.submit(ticket, jobs, order.stream, arrival)
                reply, updates = Reply(order, jobs, self._name, self._spelling), _updates(ticket, jobs, gone)
                if order.stream:
                    return await _stream(reply, updates, send)
                async for _ in updates:
                    pass
            finally:
                gone.cancel()
        content = reply.whole() if order.params.logprobs is None else await asyncio.to_thread(reply.whole)
        await Response(content, media_type="application/json")(request.scope, request.receive, send)
        return 200

    def _prepare(self, order: Order) -> list[Job]:
        runner, manifest, field = self._runner, self._runner.manifest, order.spellings["prompt"]
        if (limit := manifest.options.max_top_k) < (order.params.top_k or 0) < manifest.num_valid:
            raise ApiError(400, f"top_k must be at most {limit} for this model, got {order.params.top_k}", "top_k")
        tokenizer, jobs = runner.needs_tokenizer(), []
        for prompt in order.prompts:
            try:
                if order.chat or isinstance(prompt, str):
                    prompt = tokenizer.encode_chat(prompt) if order.chat else tokenizer.encode(prompt)
            except QsampleError as error:
                raise ApiError(400, str(error), field) from None
            if len(prompt) >= manifest.max_context:
                message = f"the prompt has {len(prompt)} tokens, and the limit is {manifest.max_context - 1}"
                raise ApiError(400, message, field, "context_length_exceeded")
            try:
                jobs += runner.jobs(prompt, order.params)
            except QsampleError as error:
                raise refusal(error, order.spellings) from None
            if failure := jobs[-1].request.error:
                raise ApiError(400, failure, order.spellings.get(str(grammar_field(order.params))))
        return jobs


async def _updates(ticket: Ticket, jobs: list[Job], gone: asyncio.Future) -> AsyncIterator[list[News]]:
    """Until every choice has ended. Raises if one fails, or if the caller leaves."""
    unfinished = len(jobs)
    while unfinished:
        await ticket.changed.wait()
        if gone.done():
            raise ClientDisconnect
        taken = ticket.take()
        for news in taken:
            if news.finish_reason == "error":
                raise _failure(jobs[news.index])
            unfinished -= news.finish_reason is not None
        if taken:
            yield taken
        if ticket.news:
            await asyncio.sleep(0)  # neither a set event nor a free socket lets another task run


def _failure(job: Job) -> ApiError:
    """The model's and the back end's failures are the server's. The rest come of the request's constraints."""
    if (error := job.result.exception()) is not None:
        return ApiError(500, str(error))
    message = str(job.request.error)
    return ApiError(500 if message == FAILURES[Status.INVALID_LOGITS] else 400, message, code="generation_failed")


async def _stream(reply: Reply, updates: AsyncIterator[list[News]], send: Send) -> int:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await send({"type": "http.response.body", "body": reply.opening(), "more_body": True})
    try:
        async for taken in updates:
            await send({"type": "http.response.body", "body": b"".join(map(reply.chunk, taken)), "more_body": True})
        status, ending = 200, reply.closing()
    except ApiError as error:
        status, ending = error.status, event(error.body())
    await send({"type": "http.response.body", "body": ending})
    return status

"""The server's routes, gathered into one ASGI application."""

import asyncio
import json
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from qsample.errors import QsampleError
from qsample.runtime.runner import Runner
from qsample.server import audio, body
from qsample.server.endpoint import GONE
from qsample.server.errors import ApiError
from qsample.server.generation import ENDPOINTS, Generation
from qsample.server.guard import Guard
from qsample.server.health import check_health
from qsample.server.limits import Limits
from qsample.server.metrics import Metrics
from qsample.server.requests import check_model
from qsample.server.tokens import DetokenizeRequest, TokenizeRequest


def _refusal(message: str) -> Response:
    return ApiError(400, message, "model", "unsupported_model").response()


def make_app(runner: Runner, name: str, limits: Limits, api_key: str | None, loopback: bool) -> FastAPI:
    metrics = Metrics(runner)
    app = FastAPI(openapi_url=None)  # with no schema there are no /docs pages, which load scripts from elsewhere
    if runner.manifest.speech is None:
        text: Any = Generation(runner, name, limits, metrics)
        speech: Any = _refusal(f"{name} takes text, and not audio")
    else:
        text = _refusal(f"{name} takes audio, and not text: use /v1/audio/transcriptions")
        speech = audio.Transcription(runner, name, limits, metrics)
    app.routes.extend(Route(path, text, methods=["POST"]) for path in ENDPOINTS)
    app.routes.extend(Route(path, speech, methods=["POST"]) for path in audio.ENDPOINTS)
    served = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "qsample"}
    served["max_model_len"] = runner.manifest.max_context  # vLLM's name for the context
    by_name = {name: served} | {each: served | {"id": each, "parent": name} for each in runner.adapters}
    app.add_middleware(Guard, api_key=api_key, loopback=loopback)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(by_name.values())}

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> dict[str, Any]:
        check_model(model, *by_name)
        return by_name[model]

    def convert(shape: type[TokenizeRequest | DetokenizeRequest], data: bytearray) -> Response:
        request = shape.read(body.parse(data))
        check_model(request.model or name, *by_name)
        try:
            return Response(json.dumps(request.answer(runner.preparation)), media_type="application/json")
        except QsampleError as error:
            raise ApiError(400, str(error), error.field) from None

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        return await asyncio.to_thread(convert, TokenizeRequest, await body.read(http, limits.max_body_bytes))

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        return await asyncio.to_thread(convert, DetokenizeRequest, await body.read(http, limits.max_body_bytes))

    @app.exception_handler(ClientDisconnect)
    async def gone(*_: object) -> Response:
        return Response(status_code=GONE)

    @app.get("/health")
    async def health() -> dict[str, str]:
        await check_health(runner)
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']!r:.200}"
        return ApiError(error.status_code, message, headers=error.headers).response()

    return app

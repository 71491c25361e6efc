"""The routes."""

import asyncio
import json
import time
from collections.abc import Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Route

from qsample.runtime.runner import Runner
from qsample.server import audio, body, tokens
from qsample.server.bodies import Model, ModelList
from qsample.server.endpoint import GONE
from qsample.server.errors import ApiError
from qsample.server.generation import ENDPOINTS, Generation
from qsample.server.guard import Guard
from qsample.server.health import check_health
from qsample.server.limits import Limits
from qsample.server.metrics import Metrics
from qsample.server.requests import check_model


def _routes(paths: Iterable[str], endpoint: Any) -> list[BaseRoute]:
    return [Route(path, endpoint, methods=["POST"]) for path in paths]


def _refusal(message: str) -> Response:
    return ApiError(400, message, "model", "unsupported_model").response()


def make_app(runner: Runner, name: str, limits: Limits, api_key: str | None, loopback: bool) -> FastAPI:
    metrics = Metrics(runner)
    if runner.manifest.speech is None:
        routes = _routes(ENDPOINTS, Generation(runner, name, limits, metrics))
        routes += _routes(audio.ENDPOINTS, _refusal(f"{name} takes text, and not audio"))
    else:
        routes = _routes(audio.ENDPOINTS, audio.Transcription(runner, name, limits, metrics))
        routes += _routes(ENDPOINTS, _refusal(f"{name} takes audio, and not text: use /v1/audio/transcriptions"))
    context = runner.manifest.max_context
    served = Model(id=name, object="model", created=int(time.time()), owned_by="qsample", max_model_len=context)

    # With no schema there are no /docs pages, which load scripts from elsewhere.
    app = FastAPI(openapi_url=None, routes=routes)
    app.add_middleware(Guard, api_key=api_key, loopback=loopback)

    @app.get("/v1/models")
    async def models() -> ModelList:
        return ModelList(object="list", data=[served])

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Model:
        check_model(model, name)
        return served

    def convert(shape: type[tokens.TokenizeRequest | tokens.DetokenizeRequest], data: bytearray) -> Response:
        request = shape.read(body.parse(data))
        check_model(request.model or name, name)
        return Response(json.dumps(tokens.answer(request, runner.preparation)), media_type="application/json")

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        return await asyncio.to_thread(convert, tokens.TokenizeRequest, await body.read(http, limits.max_body_bytes))

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        return await asyncio.to_thread(convert, tokens.DetokenizeRequest, await body.read(http, limits.max_body_bytes))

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

"""The routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from qsample.runtime.runner import Runner
from qsample.server.errors import ApiError
from qsample.server.fields import check_model
from qsample.server.generation import CHAT, TEXT, Generation
from qsample.server.guard import Guard
from qsample.server.limits import Limits
from qsample.server.metrics import Metrics


def make_app(runner: Runner, name: str, limits: Limits, api_key: str | None, loopback: bool) -> FastAPI:
    metrics = Metrics(runner)
    generation = Generation(runner, name, limits, metrics)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "qsample"}
    card["max_model_len"] = runner.manifest.max_context  # vLLM's name for it

    # With no schema there are no /docs pages, which load scripts from elsewhere.
    app = FastAPI(openapi_url=None, routes=[Route(path, generation, methods=["POST"]) for path in (TEXT, CHAT)])
    app.add_middleware(Guard, api_key=api_key, loopback=loopback)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> dict[str, Any]:
        check_model(model, name)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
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

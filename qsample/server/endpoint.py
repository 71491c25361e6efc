"""What the routes that run the model share: each request is answered or refused, and counted by its status."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qsample.runtime.runner import Runner
from qsample.server.errors import ApiError
from qsample.server.limits import Limits
from qsample.server.metrics import Metrics

GONE = 499  # nginx's status for a caller who left; it is counted and never sent


class Endpoints(ABC):
    """A group of routes, written as plain ASGI because a framework's streaming response adds work to every chunk."""

    paths: Collection[str]

    def __init__(self, runner: Runner, name: str, limits: Limits, metrics: Metrics) -> None:
        self._runner, self._name, self._limits, self._metrics = runner, name, limits, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = next(filter(scope["path"].endswith, self.paths))
        status = 500
        try:
            status = await self._answer(Request(scope, receive), send, endpoint)
        except ClientDisconnect:
            status = GONE
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        finally:
            self._metrics.requests.labels(endpoint, status).inc()

    @abstractmethod
    async def _answer(self, http: Request, send: Send, endpoint: str) -> int:
        """Send the reply, and return its status."""

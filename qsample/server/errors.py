"""Errors in OpenAI's shape."""

from collections.abc import Mapping

from fastapi import Response

from qsample.server.bodies import Error, ErrorBody

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> ErrorBody:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return ErrorBody(error=Error(message=str(self), type=kind, param=self.param, code=self.code))

    def response(self) -> Response:
        return Response(self.body().encode(), self.status, self.headers, media_type="application/json")

"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from dataclasses import dataclass

from fastapi import Response
from pydantic_core import to_json

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None  # the request's field that is at fault
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return to_json({"error": error}, ensure_ascii=True)

    def response(self) -> Response:
        return Response(self.body(), self.status, self.headers, media_type="application/json")

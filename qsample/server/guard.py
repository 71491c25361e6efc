"""Middleware that checks the API key or the Host header, and logs failures without quoting a prompt."""

import hmac
import ipaddress
import sys
import traceback
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from qsample.server.errors import ApiError


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, loopback: bool) -> None:
        self._app, self._api_key, self._loopback = app, api_key, loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] != "/health"
        refusal = self._refusal(Headers(scope=scope)) if guarded else None
        if refusal is not None:
            await refusal.response()(scope, receive, send)
            return
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__))  # without the message, which may quote a prompt
            print(f"A request failed with {type(error).__name__}:\n{frames}", end="", file=sys.stderr)
            with suppress(RuntimeError):  # the reply had begun
                await ApiError(500, "the server failed on this request").response()(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._api_key is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), self._api_key.encode()):
                challenge = {"WWW-Authenticate": "Bearer"}
                return ApiError(401, "the API key is missing or wrong", code="invalid_api_key", headers=challenge)
        elif self._loopback and not _is_local(headers.get("host", "localhost")):
            # A web page can point its own name at loopback, and its browser then treats this server as the page's.
            return ApiError(403, "without an API key, Host must be localhost or an IP address")
        return None


def _is_local(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname
        if name != "localhost":
            ipaddress.ip_address(name or "")
    except ValueError:
        return False
    return True

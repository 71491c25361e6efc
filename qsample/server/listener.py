"""The socket, and uvicorn on it."""

import asyncio
import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from qsample.errors import QsampleError
from qsample.server.limits import PATIENCE


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's delay off only if the socket names its protocol, which create_server's does not.
        return socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "no such host"
        raise QsampleError(f"cannot listen on {host}, port {port}: {reason}") from error


def is_loopback(listening: socket.socket) -> bool:
    return ipaddress.ip_address(listening.getsockname()[0]).is_loopback


def url(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: ASGIApp, listening: socket.socket, ready: Callable[[], None]) -> None:
    """Returns after SIGTERM or SIGINT, once the requests that had arrived are answered."""
    config = uvicorn.Config(app, http=Connection, ws="none", lifespan="off", access_log=False, log_level="warning")
    server = _Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn does this too, but only after `ready`
        signal.signal(number, server.handle_exit)
    ready()
    server.run([listening])


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: object) -> None:
        """uvicorn's own ends by the signal however well it went, and a second Ctrl-C prints a traceback a request."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)


class Connection(H11Protocol):
    """Drops a caller who has stopped reading, whose reply would otherwise stay in memory and hold up a shutdown."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        transport.set_write_buffer_limits(0)  # so that even the last few bytes of a reply start the clock
        super().connection_made(transport)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(self.transport.get_write_buffer_size() + 1)

    def resume_writing(self) -> None:
        self._relax()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._relax()
        super().connection_lost(exc)

    def _watch(self, before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < before:
            self._deadline = self.loop.call_later(PATIENCE, self._watch, unsent)
        else:
            self.transport.abort()

    def _relax(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()

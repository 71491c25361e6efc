"""Opens the listening socket, and runs uvicorn on it."""

import asyncio
import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from qsample.errors import QsampleError
from qsample.server.connection import Connection

RETRY_SECONDS = 0.1  # the pause after a connection could not be accepted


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
    """Serve until SIGTERM or SIGINT, and return once the requests that had arrived are answered."""
    config = uvicorn.Config(app, ws="none", lifespan="off", access_log=False, log_level="warning")
    server = _Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn does this too, but only after `ready`
        signal.signal(number, server.handle_exit)
    ready()
    server.run([listening])


class _Server(uvicorn.Server):
    async def startup(self, sockets: Any = None) -> None:
        await super().startup([])
        self._accepting = asyncio.create_task(self._accept(*sockets))

    async def shutdown(self, sockets: Any = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)

    async def _accept(self, listening: socket.socket) -> None:
        """Accept connections. Out of descriptors, asyncio's own loop frees none and logs thousands of tracebacks."""
        loop, opening = asyncio.get_running_loop(), set()
        protocol = partial(Connection, self.config, self.server_state, {})
        listening.setblocking(False)
        listening.listen(self.config.backlog)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listening)
            except OSError:
                for connection in list(self.server_state.connections):
                    cast(Connection, connection).drop_if_silent()
                await asyncio.sleep(RETRY_SECONDS)
            else:
                opening.add(task := loop.create_task(loop.connect_accepted_socket(protocol, accepted)))
                task.add_done_callback(opening.discard)

    def handle_exit(self, sig: int, frame: object) -> None:
        """Shut down cleanly. uvicorn's handler ends by the signal, and prints tracebacks on a second Ctrl-C."""
        self.should_exit = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)

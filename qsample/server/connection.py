"""A connection that ends when its caller stops sending or reading."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from qsample.server.limits import HEAD_SECONDS, PATIENCE

CROWDED_SECONDS = 0.5  # replaces HEAD_SECONDS while the server has no file descriptor left


class Connection(H11Protocol):
    """HTTP/1.1 with deadlines: a silent caller holds a file descriptor, and an unread reply delays a shutdown."""

    _reading_deadline: asyncio.TimerHandle | None = None
    _head_deadline: asyncio.TimerHandle | None = None
    _waiting_since = 0.0  # when the connection began to wait for its next request

    def connection_made(self, transport: Any) -> None:
        transport.set_write_buffer_limits(0)  # so that even the last few bytes of a reply start the clock
        super().connection_made(transport)
        self._expect_a_request()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._expect_a_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(self.transport.get_write_buffer_size() + 1)

    def resume_writing(self) -> None:
        _cancel(self._reading_deadline)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._reading_deadline)
        _cancel(self._head_deadline)
        super().connection_lost(exc)

    def drop_if_silent(self) -> None:
        """Make room for another connection, unless this one is new or has a request in progress."""
        if self.loop.time() - self._waiting_since > CROWDED_SECONDS:
            self._close_unless_busy()

    def _expect_a_request(self) -> None:
        """Start the deadline for the next request. uvicorn's timer runs only after a reply, and any byte stops it."""
        _cancel(self._head_deadline)
        self._waiting_since = self.loop.time()
        self._head_deadline = self.loop.call_later(HEAD_SECONDS, self._close_unless_busy)

    def _close_unless_busy(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()  # closing first sends what is left of a reply

    def _watch(self, before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < before:
            self._reading_deadline = self.loop.call_later(PATIENCE, self._watch, unsent)
        else:
            self.transport.abort()


def _cancel(deadline: asyncio.TimerHandle | None) -> None:
    if deadline is not None:
        deadline.cancel()

"""Limits on what a client can hold before its key is checked. Uvicorn has none on headers or slow senders.

Time counts only while the server waits for the client, so a long wait or an event stream is never cut.
"""

import asyncio
import resource
import time
from http import HTTPStatus
from typing import Any

import structlog
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from skillyard.common.settings import Settings
from skillyard.protocols.http.replies import ErrorCode, error_response

MAX_HEADER_BYTES = 32 * 1024
MAX_HEADERS = 100
MAX_PIPELINED = 16
MIN_BODY_BYTES_PER_SECOND = 1024
# A new client gets this long to send its request before it can lose its place to another.
_GRACE_SECONDS = 1
# Closing with input unread would reset the connection, and the client might never see why it was refused.
_LINGER_SECONDS = 2
_MAX_LINGERING = 128
_OTHER_FILES = 256

log = structlog.get_logger()


class ConnectionTracker:
    """Every open connection of one server. Each dict is a set, oldest first."""

    def __init__(self, settings: Settings) -> None:
        self.timeout = settings.request_timeout_seconds
        self.limit = _within_file_limit(settings.max_connections)
        self.open: set[LimitedProtocol] = set()
        self.awaiting_client: dict[LimitedProtocol, float] = {}
        self.lingering: dict[LimitedProtocol, None] = {}
        self._warned_at = float("-inf")

    def make_room(self) -> bool:
        """At the limit, drops an idle or half-sent connection, so that such connections cannot lock callers out."""
        if len(self.open) < self.limit:
            return True
        now = time.monotonic()
        if now - self._warned_at > 60:
            self._warned_at = now
            log.warning("connection_limit_reached", limit=self.limit)
        for connection, since in self.awaiting_client.items():
            if now - since < _GRACE_SECONDS:
                break
            if not connection.transport.get_write_buffer_size():  # or its last reply would be cut short
                connection.drop()
                return True
        return False

    def forget(self, connection: "LimitedProtocol") -> None:
        self.open.discard(connection)
        self.awaiting_client.pop(connection, None)
        self.lingering.pop(connection, None)

    async def enforce_timeouts(self) -> None:
        """Checks all connections periodically, which costs less than a timer for each request."""
        while True:
            await asyncio.sleep(min(1, self.timeout / 4))
            now = time.monotonic()
            for connection in [*self.awaiting_client, *self.lingering]:
                connection.check_time(now)


class LimitedProtocol(HttpToolsProtocol):
    def __init__(self, connections: ConnectionTracker, **options: Any) -> None:
        super().__init__(**options)
        self._all = connections
        self._due: float | None = None  # when the client must have sent more
        self._header_bytes = 0  # read since the last body data, so trailers and chunk extensions count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._all.make_room():
            self._all.open.add(self)
            self._await_client(self._all.timeout)
        else:
            self._refuse(
                503, "unavailable", f"All {self._all.limit:,} connections are in use. Try again shortly."
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and self in self._all.open and not self.transport.is_closing():
            if self._due is None:
                self._due = time.monotonic() + self._all.timeout
            room = MAX_HEADER_BYTES - self._header_bytes
            piece, data = data[:room], data[room:]
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes == MAX_HEADER_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self._refuse_headers()

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse_headers()
        elif len(self.pipeline) >= MAX_PIPELINED:
            self.drop()
        if self in self._all.open:
            self._header_bytes = 0
            super().on_headers_complete()
            self._due = time.monotonic() + self._all.timeout

    def on_body(self, body: bytes) -> None:
        if self not in self._all.open:
            return
        self._header_bytes = 0
        if self._due and not self.cycle.response_complete:  # A refused request's body gets no more time.
            earned = self._due + len(body) / MIN_BODY_BYTES_PER_SECOND
            self._await_client(min(earned - time.monotonic(), self._all.timeout))
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self not in self._all.open:
            return
        self._header_bytes, self._due = 0, None
        if self.cycle.response_complete:
            # The reply came first, and the rest of the body has since cancelled Uvicorn's idle timer.
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            self._all.awaiting_client.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self in self._all.open and (self.cycle.more_body or not self.pipeline):
            self._all.awaiting_client.setdefault(self, time.monotonic())
        if not self.cycle.more_body:
            self._due = None
        super().on_response_complete()

    def check_time(self, now: float) -> None:
        if self._due is None or now < self._due:
            return
        if self in self._all.lingering:
            self.drop()
        elif self.pipeline or self.flow.read_paused or (self.cycle and self.cycle.waiting_for_100_continue):
            self._due = now + self._all.timeout  # The server is the one that is not reading.
        elif self._header_bytes or (self.cycle and not self.cycle.response_complete):
            self._refuse(
                408, "timeout", f"The request came too slowly; it may stall for {self._all.timeout:g} s."
            )
        else:
            self.drop()

    def drop(self) -> None:
        self._all.forget(self)
        self.transport.abort()

    def _await_client(self, seconds: float) -> None:
        now = time.monotonic()
        self._due = now + seconds
        self._all.awaiting_client.pop(self, None)
        self._all.awaiting_client[self] = now

    def _refuse_headers(self) -> None:
        limit = f"{MAX_HEADER_BYTES:,} bytes or {MAX_HEADERS} lines"
        if self in self._all.open:
            self._refuse(431, "too_large", f"The request's URL and headers are over the limit of {limit}.")

    def _refuse(self, status: int, code: ErrorCode, message: str) -> None:
        if self.cycle and not self.cycle.response_complete:
            if self.cycle.response_started or self.pipeline:
                return self.drop()
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._all.forget(self)
        if len(self._all.lingering) >= _MAX_LINGERING:
            next(iter(self._all.lingering)).drop()
        self._all.lingering[self] = None
        self._due = time.monotonic() + _LINGER_SECONDS
        reply = error_response(status, code, message)
        head = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), b"connection: close"]
        self.transport.write(b"\r\n".join([*head, *map(b": ".join, reply.raw_headers), b"", reply.body]))
        self.transport.write_eof()
        return None


def _within_file_limit(connections: int) -> int:
    """Raises the limit on open files, and gives how many connections fit with files to spare for Postgres."""
    reserved = _MAX_LINGERING + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = connections + reserved if hard == resource.RLIM_INFINITY else min(connections + reserved, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(files - reserved, 1)

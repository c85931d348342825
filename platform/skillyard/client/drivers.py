"""The only code that differs between blocking and asyncio: sending, sleeping and running an operation."""

import os
import ssl
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import httpx2

from skillyard.client.address import proxy_for
from skillyard.client.events import OnProgress, Progress, is_stream

T = TypeVar("T")
Transport = TypeVar("Transport", httpx2.HTTPTransport, httpx2.AsyncHTTPTransport)

MAX_IDLE_CONNECTIONS = 100
# Less than the server's five seconds, so that it never closes a connection just as we use it.
_ONE_CONNECTION = httpx2.Limits(max_connections=1, keepalive_expiry=4)


class Connections(Generic[Transport]):
    """Idle connections, one in each transport.

    httpx2's own pool scans every connection on each request, which doubles the cost of a call at 32 in flight.
    """

    def __init__(self, kind: type[Transport], server: httpx2.URL) -> None:
        # Loading the trusted certificates takes 30 ms, and plain HTTP has no use for them.
        tls = (
            httpx2.create_ssl_context()
            if server.scheme == "https"
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        proxy = proxy_for(server)
        self._open: Callable[[], Transport] = lambda: kind(verify=tls, proxy=proxy, limits=_ONE_CONNECTION)
        self._held: tuple[object, deque[Transport]] = (None, deque())

    def idle(self, owner: object) -> deque[Transport]:
        """A socket belongs to the process or event loop that opened it, so a new owner starts with none."""
        held = self._held
        if held[0] != owner:
            held = self._held = (owner, deque())
        return held[1]

    def take(self, idle: deque[Transport]) -> Transport:
        try:
            return idle.pop()
        except IndexError:
            return self._open()

    @staticmethod
    def surplus(idle: deque[Transport], keep: int) -> Iterator[Transport]:
        with suppress(IndexError):  # Another thread took the last one.
            while len(idle) > keep:
                yield idle.popleft()


class Blocking:
    """Its coroutines block where they would suspend, so an operation ends in one step with no event loop."""

    def __init__(self, server: httpx2.URL) -> None:
        self._connections = Connections(httpx2.HTTPTransport, server)

    def run(self, operation: Coroutine[Any, Any, T]) -> T:
        try:
            operation.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise RuntimeError("an operation awaited something other than its driver")

    async def send(self, request: httpx2.Request, on_progress: OnProgress | None = None) -> httpx2.Response:
        idle = self._connections.idle(os.getpid())
        transport = self._connections.take(idle)
        try:
            response = transport.handle_request(request)
            if on_progress and is_stream(response):
                progress = Progress(on_progress)
                for chunk in response.iter_bytes():
                    progress.feed(chunk)
                response = progress.reply()
            response.read()
        except BaseException:
            transport.close()
            raise
        idle.append(transport)
        await self.close(keep=MAX_IDLE_CONNECTIONS)
        return response

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self, keep: int = 0) -> None:
        for transport in self._connections.surplus(self._connections.idle(os.getpid()), keep):
            transport.close()


class Awaitable:
    """Leaves an operation to the caller's event loop."""

    def __init__(self, server: httpx2.URL) -> None:
        import asyncio  # Blocking programs do not pay for this import.

        self._loop = asyncio.get_running_loop
        self._sleep = asyncio.sleep
        self._connections = Connections(httpx2.AsyncHTTPTransport, server)

    def run(self, operation: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return operation

    async def send(self, request: httpx2.Request, on_progress: OnProgress | None = None) -> httpx2.Response:
        idle = self._connections.idle(self._loop())
        transport = self._connections.take(idle)
        try:
            response = await transport.handle_async_request(request)
            if on_progress and is_stream(response):
                progress = Progress(on_progress)
                async for chunk in response.aiter_bytes():
                    progress.feed(chunk)
                response = progress.reply()
            await response.aread()
        except BaseException:
            await transport.aclose()
            raise
        idle.append(transport)
        await self.close(keep=MAX_IDLE_CONNECTIONS)
        return response

    async def sleep(self, seconds: float) -> None:
        await self._sleep(seconds)

    async def close(self, keep: int = 0) -> None:
        for transport in self._connections.surplus(self._connections.idle(self._loop()), keep):
            await transport.aclose()

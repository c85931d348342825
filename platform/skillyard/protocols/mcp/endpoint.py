"""The route. It checks the key, and loads the SDK when a client first comes: that takes about a second."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from fastapi import APIRouter, FastAPI, Request
from starlette.types import Receive, Scope, Send

from skillyard.protocols.http.access import key_of
from skillyard.server.engine import Engine

if TYPE_CHECKING:
    from skillyard.protocols.mcp.transport import Transport


def mcp_router(engine: Engine) -> APIRouter:
    endpoint = _Endpoint(engine)
    router = APIRouter(lifespan=endpoint.lifespan)
    for path in ("/mcp", "/mcp/"):  # a redirect would lose the key
        router.add_route(path, endpoint, include_in_schema=False)  # type: ignore[arg-type]
    return router


class _Endpoint:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: asyncio.Task[None] | None = None
        self._transport: asyncio.Future[Transport] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        key = await key_of(http)
        key.require("call")
        if self._transport is None:
            self._transport = asyncio.get_running_loop().create_future()
            self._running = asyncio.create_task(self._run(self._transport))
        await (await asyncio.shield(self._transport)).serve(http, key, send)

    @asynccontextmanager
    async def lifespan(self, _app: FastAPI) -> AsyncIterator[None]:
        yield
        if self._running:
            self._running.cancel()
            with suppress(asyncio.CancelledError):
                await self._running

    async def _run(self, ready: "asyncio.Future[Transport]") -> None:
        try:
            module = await asyncio.to_thread(import_module, "skillyard.protocols.mcp.transport")
            await module.Transport(self._engine).run(ready)
        except Exception as error:
            self._transport = None  # the next client starts it again
            if ready.done():
                raise
            ready.set_exception(error)

"""The route /mcp. It checks the key, and imports the SDK for the first client, since that takes about a second."""

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING

from fastapi import Request
from starlette.types import Receive, Scope, Send

from skillyard.protocols.http.routing import key_of
from skillyard.protocols.tools.running import ToolRunner
from skillyard.server.engine import Engine

if TYPE_CHECKING:
    from skillyard.protocols.mcp.transport import McpTransport


class McpEndpoint:
    def __init__(self, engine: Engine, tools: ToolRunner) -> None:
        self._parts = engine, tools
        self._running: asyncio.Task[None] | None = None
        self._transport: asyncio.Future[McpTransport] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        key = await key_of(http)
        key.require("call")
        if self._transport is None:
            self._transport = asyncio.get_running_loop().create_future()
            self._running = asyncio.create_task(self._run(self._transport))
        await (await asyncio.shield(self._transport)).serve(http, key, send)

    async def _run(self, ready: "asyncio.Future[McpTransport]") -> None:
        try:
            module = await asyncio.to_thread(import_module, "skillyard.protocols.mcp.transport")
            await module.McpTransport(*self._parts).run(ready)
        except Exception as error:
            self._transport = None  # the next client starts it again
            if ready.done():
                raise
            ready.set_exception(error)

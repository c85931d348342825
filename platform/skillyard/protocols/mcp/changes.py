"""Tells listening clients that the list of tools may have changed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Response
from fastapi.responses import StreamingResponse
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from skillyard.auth.keys import Key
from skillyard.errors import Unavailable
from skillyard.protocols.http import events
from skillyard.server.engine import Engine

_CHANGED = 'event: message\ndata: {"jsonrpc":"2.0","method":"notifications/tools/list_changed"}\n\n'


class Changes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._announced = engine.catalog.revision
        self._bus = InMemorySubscriptionBus()
        self.listen = ListenHandler(self._bus)

    async def announce(self) -> None:
        if self._engine.is_closing:
            self.listen.close()
        elif self._announced == self._engine.catalog.revision:
            return
        self._announced = self._engine.catalog.revision
        await self._bus.publish(ToolsListChanged())

    def stream(self, key: Key) -> Response:
        """The older revision's GET stream."""
        return StreamingResponse(self._events(key), media_type=events.EVENT_STREAM, headers=events.HEADERS)

    async def _events(self, key: Key) -> AsyncIterator[str]:
        changed = asyncio.Event()
        unsubscribe = self._bus.subscribe(lambda _: changed.set())
        try:
            with suppress(Unavailable):
                while not self._engine.is_closing and await self._engine.keys.get(key.id):
                    is_news = changed.is_set()
                    changed.clear()
                    yield _CHANGED if is_news else ": waiting\n\n"
                    with suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), events.KEEP_ALIVE_SECONDS)
        finally:
            unsubscribe()

"""Tells listening clients that the list of tools may have changed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from skillyard.auth.keys import Key, Keys
from skillyard.errors import Unavailable
from skillyard.messaging.notifications import Notifications
from skillyard.protocols.http.replies import KEEP_ALIVE_SECONDS
from skillyard.registry.catalog import Catalog

_MESSAGE = '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'
_CHANGED = format_sse_event(event="message", data_str=_MESSAGE)


class ToolListNotifier:
    def __init__(self, catalog: Catalog, keys: Keys, notifications: Notifications) -> None:
        self._catalog, self._keys, self._notifications = catalog, keys, notifications
        self._announced = catalog.revision
        self._bus = InMemorySubscriptionBus()
        self.listen = ListenHandler(self._bus)

    async def announce(self) -> None:
        if self._notifications.is_closing:
            self.listen.close()
        elif self._announced == self._catalog.revision:
            return
        self._announced = self._catalog.revision
        await self._bus.publish(ToolsListChanged())

    async def events(self, key: Key) -> AsyncIterator[bytes]:
        """The GET stream of MCP's older revision. It ends when the key is revoked."""
        changed = asyncio.Event()
        unsubscribe = self._bus.subscribe(lambda _: changed.set())
        try:
            with suppress(Unavailable):
                while not self._notifications.is_closing and await self._keys.get(key.id):
                    is_news = changed.is_set()
                    changed.clear()
                    yield _CHANGED if is_news else KEEPALIVE_COMMENT
                    with suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), KEEP_ALIVE_SECONDS)
        finally:
            unsubscribe()

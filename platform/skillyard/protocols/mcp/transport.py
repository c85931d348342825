"""Wraps the SDK's stateless HTTP transport, and adds what clients of MCP's older revision need.

Those cancel, and respond to an elicitation, by a separate POST, which may reach another orchestrator. They hear
of changes on a GET stream.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Self

from fastapi import Request, Response
from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from skillyard.auth.keys import Key, Keys
from skillyard.common import large
from skillyard.errors import Unavailable
from skillyard.messaging.notifications import Notifications
from skillyard.protocols.http import bodies
from skillyard.protocols.http.replies import EVENT_HEADERS, KEEP_ALIVE_SECONDS, wants_events
from skillyard.protocols.mcp import elicitation
from skillyard.protocols.mcp.origins import refusal_of
from skillyard.protocols.mcp.resends import ResendTracker
from skillyard.protocols.mcp.server import CLIENT_HEADER, McpMethods, McpRequest, create_server
from skillyard.protocols.tools.running import ToolRunner
from skillyard.registry.catalog import Catalog
from skillyard.sdk.jsonvalues import parse_or_none
from skillyard.server.engine import Engine
from skillyard.store import resends

SWEEP_SECONDS = 60
_TICK_SECONDS = 0.25
_SMALL_MESSAGE_BYTES = 64 * 1024

_MESSAGE = '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'
_CHANGED = format_sse_event(event="message", data_str=_MESSAGE)


class ToolListNotifier:
    """Tells listening clients that the list of tools may have changed."""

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
        """The GET stream of MCP's older revision. It ends when the key is revoked, or it or the token expires."""
        changed = asyncio.Event()
        unsubscribe = self._bus.subscribe(lambda _: changed.set())
        try:
            with suppress(Unavailable):
                while not self._notifications.is_closing and await self._keys.get(key.id):
                    if key.token and time.time() > key.token.expires_at:
                        return
                    is_news = changed.is_set()
                    changed.clear()
                    yield _CHANGED if is_news else KEEPALIVE_COMMENT
                    with suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), KEEP_ALIVE_SECONDS)
        finally:
            unsubscribe()


class McpTransport:
    def __init__(self, engine: Engine, tools: ToolRunner) -> None:
        """Wires up the MCP server, giving each of its parts what it needs from the engine."""
        settings, catalog, self._digests = engine.settings, engine.catalog, engine.digests
        self._settings, self._database = settings, engine.database
        self._max_body_bytes = bodies.body_limit(settings.max_arguments_bytes)
        self._notifier = ToolListNotifier(catalog, engine.keys, engine.notifications)
        self._resends = ResendTracker(engine.database, self._digests, engine.cipher, engine.lifecycle)
        methods = McpMethods(
            settings, catalog, self._digests, engine.requests, tools, self._resends, engine.files
        )
        server = create_server(methods, self._notifier.listen)
        self._sdk = StreamableHTTPSessionManager(
            server, stateless=True, max_request_body_size=self._max_body_bytes
        )

    async def run(self, ready: asyncio.Future[Self]) -> None:
        async with self._sdk.run():
            ready.set_result(self)
            swept = time.monotonic()
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                await self._notifier.announce()
                if time.monotonic() - swept > SWEEP_SECONDS:
                    swept = time.monotonic()
                    await self._resends.forget_old()

    async def serve(self, http: Request, key: Key, send: Send) -> None:
        sent = http.state.mcp = McpRequest(key, http, send)
        response = await refusal_of(http, self._settings)
        if response is None and http.method == "GET" and sent.client and wants_events(http):
            response = EventSourceResponse(self._notifier.events(key), headers=EVENT_HEADERS)
        if response:
            await response(http.scope, http.receive, send)
            return
        async with bodies.large_body(http, key, self._max_body_bytes) as body:
            if len(body) > _SMALL_MESSAGE_BYTES:
                # The SDK would parse them on the event loop.
                split = partial(large.split_off_arguments, under=("params",))
                body, sent.large_arguments = await bodies.parse_in_helper(split, body, key)
        match parse_or_none(body) if len(body) <= _SMALL_MESSAGE_BYTES else None:
            case {"method": "initialize"} as initialize:
                send = _with_client_id(send, elicitation.modes_in(initialize))
            case {"id": str() as which, **answer} if sent.client and "method" not in answer:
                name = sent.relay_name(self._digests, which)
                await resends.relay(self._database, name, elicitation.relayed(answer.get("result")))
                await Response(status_code=202)(http.scope, http.receive, send)
                return
            case {"method": "notifications/cancelled", "params": {"requestId": which}} if sent.client:
                await self._resends.cancel(sent.holder(self._digests, which))
                await Response(status_code=202)(http.scope, http.receive, send)
                return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            if (message := unread.pop() if unread else await http.receive())["type"] == "http.disconnect":
                sent.hung_up.set()
            return message

        await self._sdk.handle_request(http.scope, receive, send)


def _with_client_id(send: Send, suffix: str) -> Send:
    """Gives the client an id to send back, which is stored nowhere. It tells whose request a cancellation names."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            MutableHeaders(scope=message)[CLIENT_HEADER] = secrets.token_hex(16) + suffix
        await send(message)

    return sending

"""Wraps the SDK's stateless HTTP transport, and adds what clients of MCP's older revision need.

Those cancel by a separate POST, which may reach another orchestrator, and hear of changes on a GET stream.
"""

import asyncio
import json
import secrets
import time
from contextlib import suppress
from typing import Any, Self

from fastapi import Request, Response
from fastapi.sse import EventSourceResponse
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Message, Send

from skillyard.auth.keys import Key
from skillyard.protocols.http import bodies
from skillyard.protocols.http.replies import EVENT_HEADERS, wants_events
from skillyard.protocols.mcp.changes import ToolListNotifier
from skillyard.protocols.mcp.origins import OriginCheck
from skillyard.protocols.mcp.requests import CLIENT_HEADER, McpRequest
from skillyard.protocols.mcp.resends import ResendTracker
from skillyard.protocols.mcp.server import McpMethods, create_server
from skillyard.protocols.tools.running import ToolRunner
from skillyard.sdk.jsonvalues import Unparsed
from skillyard.server.engine import Engine

SWEEP_SECONDS = 60
_TICK_SECONDS = 0.25
_SMALL_MESSAGE_BYTES = 64 * 1024


class McpTransport:
    def __init__(self, engine: Engine, tools: ToolRunner) -> None:
        """Wires up the MCP server, giving each of its parts what it needs from the engine."""
        settings, catalog, self._digests = engine.settings, engine.catalog, engine.digests
        self._max_body_bytes = bodies.body_limit(settings.max_arguments_bytes)
        self._origins = OriginCheck(settings)
        self._notifier = ToolListNotifier(catalog, engine.keys, engine.notifications)
        self._resends = ResendTracker(engine.database, self._digests, engine.lifecycle)
        methods = McpMethods(settings, catalog, self._digests, engine.requests, tools, self._resends)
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
        sent = http.state.mcp = McpRequest(key, http)
        response = await self._origins.refusal(http)
        if response is None and http.method == "GET" and sent.client and wants_events(http):
            response = EventSourceResponse(self._notifier.events(key), headers=EVENT_HEADERS)
        if response:
            await response(http.scope, http.receive, send)
            return
        async with bodies.large_body(http, key, self._max_body_bytes) as body:
            if len(body) > _SMALL_MESSAGE_BYTES:
                body, sent.large_arguments = await bodies.parse_in_helper(_split_off_arguments, body, key)
        match _parse_if_small(body):
            case {"method": "initialize"}:
                send = _with_client_id(send)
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


def _parse_if_small(body: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(body) if len(body) <= _SMALL_MESSAGE_BYTES else None


def _with_client_id(send: Send) -> Send:
    """Gives the client an id to send back, which is stored nowhere. It tells whose request a cancellation names."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            message["headers"] = [
                *message["headers"],
                (CLIENT_HEADER.encode(), secrets.token_hex(16).encode()),
            ]
        await send(message)

    return sending


def _split_off_arguments(body: bytes) -> tuple[bytes, str | None]:
    """A `tools/call` without its arguments, and those as text: the SDK would parse them on the event loop."""
    with suppress(ValueError, RecursionError):
        match message := json.loads(body):
            case {"method": "tools/call", "params": {"arguments": dict()} as params}:
                arguments = Unparsed.of(params.pop("arguments"))
                return json.dumps(message).encode(), arguments.text
    return body, None

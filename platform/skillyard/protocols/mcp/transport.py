"""HTTP around the SDK's stateless transport, with what that leaves out for clients of the older revision.

They cancel by a separate POST, which may reach another orchestrator, and hear of changes on a GET stream.
"""

import asyncio
import json
import secrets
import time
from contextlib import suppress
from typing import Any, Self

from fastapi import Request, Response
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Message, Send

from skillyard.auth.keys import Key
from skillyard.errors import Unavailable
from skillyard.protocols.http.access import body_in_turn, off_the_loop
from skillyard.protocols.http.bodies import room_for_arguments
from skillyard.protocols.http.events import are_wanted
from skillyard.protocols.mcp.changes import Changes
from skillyard.protocols.mcp.exchange import CLIENT_HEADER, Exchange
from skillyard.protocols.mcp.messages import take_arguments
from skillyard.protocols.mcp.origins import Origins
from skillyard.protocols.mcp.server import create_server
from skillyard.protocols.mcp.tickets import Tickets
from skillyard.server.engine import Engine

SWEEP_SECONDS = 60
_TICK_SECONDS = 0.25
_SMALL_MESSAGE_BYTES = 64 * 1024


class Transport:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._origins = Origins(engine.settings)
        self._changes = Changes(engine)
        self._tickets = Tickets(engine)
        self._sdk = StreamableHTTPSessionManager(
            create_server(self._changes),
            stateless=True,
            max_request_body_size=room_for_arguments(engine.settings),
        )

    async def run(self, ready: asyncio.Future[Self]) -> None:
        async with self._sdk.run():
            ready.set_result(self)
            swept = time.monotonic()
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                await self._changes.announce()
                if time.monotonic() - swept > SWEEP_SECONDS:
                    swept = time.monotonic()
                    with suppress(Unavailable):
                        await self._tickets.sweep()

    async def serve(self, http: Request, key: Key, send: Send) -> None:
        exchange = http.state.exchange = Exchange(self._engine, key, http)
        response = await self._origins.refusal(http)
        if response is None and http.method == "GET" and exchange.client and are_wanted(http):
            response = self._changes.stream(key)
        if response:
            await response(http.scope, http.receive, send)
            return
        async with body_in_turn(http, key, room_for_arguments(self._engine.settings)) as body:
            http.state.arguments = None
            if len(body) > _SMALL_MESSAGE_BYTES:
                body, http.state.arguments = await off_the_loop(take_arguments, body, key)
        match _if_small(body):
            case {"method": "initialize"}:
                send = _naming_the_client(send)
            case {"method": "notifications/cancelled", "params": {"requestId": which}} if exchange.client:
                await self._tickets.withdraw(exchange.holder(which))
                await Response(status_code=202)(http.scope, http.receive, send)
                return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            if (message := unread.pop() if unread else await http.receive())["type"] == "http.disconnect":
                exchange.gone.set()
            return message

        await self._sdk.handle_request(http.scope, receive, send)


def _if_small(body: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(body) if len(body) <= _SMALL_MESSAGE_BYTES else None


def _naming_the_client(send: Send) -> Send:
    """Clients number their requests alike. The id that they echo tells whose is cancelled; it is stored nowhere."""

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            message["headers"] = [
                *message["headers"],
                (CLIENT_HEADER.encode(), secrets.token_hex(16).encode()),
            ]
        await send(message)

    return sending

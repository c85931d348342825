"""The tools to put before a model: all of them, those that a message needs, or a list that never changes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.calls.requests import Request
from skillyard.errors import Unavailable
from skillyard.protocols.tools.listing import tool_of
from skillyard.protocols.tools.records import Tool
from skillyard.search import budget, prose, routes
from skillyard.search.selection import SearchContext, Selection
from skillyard.server.engine import Engine
from skillyard.store import routing_log


@dataclass(frozen=True)
class Room:
    """How much space the tools may take, and how much each one does."""

    size: int
    cost: Callable[[Tool], int]


def audience_of(key: Key, request: Request) -> SearchContext:
    request_id = request.id if request.is_stored else None
    return SearchContext(key, request.pin, request.actions, request.session_id, request_id, request.user_id)


async def fitted(skills: list[Tool], builtins: list[Tool], room: Room | None) -> list[Tool]:
    """Room goes first to the hot skills, the first skill and the built-in tools."""
    if room is None:
        return [*skills, *builtins]
    favoured = {tool.name for tool in (*skills[:1], *builtins)}
    return await asyncio.to_thread(
        budget.fit,
        [*skills, *builtins],
        room.size,
        cost=room.cost,
        shortened=lambda tool: replace(tool, description=prose.essence(tool.description)),
        first=lambda tool: tool.hot or tool.name in favoured,
    )


async def offer(
    engine: Engine, audience: SearchContext, selection: Selection, builtins: list[Tool], room: Room | None
) -> tuple[list[Tool], UUID]:
    """The selection's tools that fit, and the route that records them."""
    tools = await fitted([tool_of(found.resolved) for found in selection.found], builtins, room)
    return tools, await routes.record(engine.database, audience, selection, {tool.name for tool in tools})


async def note_route(engine: Engine, key: Key, route_id: UUID | None, call_id: UUID) -> None:
    if route_id:
        with suppress(Unavailable):  # The call was accepted, and a 503 now would suggest otherwise.
            await routing_log.link(engine.database, route_id, key.caller, call_id)

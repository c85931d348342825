"""Tool definitions for a model, in its provider's shape."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Query, Response

from skillyard.calls.requests import Scope
from skillyard.protocols.http.access import Caller, Services
from skillyard.protocols.http.bodies import Label
from skillyard.protocols.providers import FORMATS, format_named
from skillyard.protocols.tools import prompt
from skillyard.protocols.tools.builtins import SEARCH_BUILTINS, offered_builtins
from skillyard.protocols.tools.listing import callable_skills, tool_of
from skillyard.protocols.tools.offers import Room, audience_of, fitted, offer
from skillyard.protocols.tools.records import Tool
from skillyard.sdk.jsonvalues import dumps
from skillyard.search.budget import tokens

router = APIRouter(prefix="/v1", tags=["tools"])

_FOUND_BY_DEFAULT = 5
_MOST_FOUND = 1000


@router.get("/tools", response_model=dict[str, Any])
async def list_tools(
    key: Caller,
    engine: Services,
    format: Annotated[str, Query(description=f"One of {', '.join(FORMATS)}, prompt.")],
    query: Annotated[str | None, Query(description="The user's message, to choose cold skills by.")] = None,
    category: Label | None = None,
    limit: Annotated[
        int | None, Query(ge=1, description="The most skills; with a query, cold ones (5).")
    ] = None,
    token_budget: Annotated[int | None, Query(ge=1, description="The most tokens for all the tools.")] = None,
    session_id: UUID | None = None,
    builtins: Annotated[bool, Query(description="Whether the built-in tools follow the skills.")] = True,
    fixed: Annotated[bool, Query(description="Hot skills, and tools to search and call the others.")] = False,
) -> Response:
    """What this key and session may call: hot skills first or, with a query, the best first."""
    key.require("call")
    define = prompt.line if format == "prompt" else format_named(format).definition
    request = await engine.requests.for_scope(key, Scope(session_id=session_id))
    room = _room(token_budget, define, prompt.ADVICE if format == "prompt" else "")
    extras = [*(SEARCH_BUILTINS if fixed else ()), *(offered_builtins() if builtins else ())]
    reply: dict[str, Any] = {}
    if query is None:
        skills = await callable_skills(engine, key, request, category)
        skills = [one for one in skills if not fixed or one.skill.manifest.exposure == "hot"][:limit]
        tools = await fitted(await asyncio.to_thread(lambda: [*map(tool_of, skills)]), extras, room)
    else:
        audience, limit = audience_of(key, request), min(limit or _FOUND_BY_DEFAULT, _MOST_FOUND)
        selection = await engine.search.select(audience, query, limit=limit, category=category)
        tools, route_id = await offer(engine, audience, selection, extras, room)
        skills = [found.resolved for found in selection.found]
        reply = {"route_id": str(route_id), "search": selection.quality}
    if room:
        reply["left_out"] = len(skills) + len(extras) - len(tools)

    def written() -> str:
        definitions = [dumps(define(tool)) for tool in tools]
        if format == "prompt":
            reply["prompt"] = prompt.whole([*map(prompt.line, tools)])
        return f'{{"tools":[{",".join(definitions)}]{"," if reply else ""}{dumps(reply)[1:]}'

    return Response(await asyncio.to_thread(written), media_type="application/json")


def _room(budget: int | None, define: Callable[[Tool], Any], preface: str) -> Room | None:
    if budget is None:
        return None
    return Room(budget - tokens(preface) - 1, lambda tool: tokens(f"{dumps(define(tool))},"))

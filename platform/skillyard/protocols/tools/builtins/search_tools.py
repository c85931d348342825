"""Searches the catalogue, for an agent whose list of tools cannot change."""

from collections.abc import Mapping
from typing import Any

from skillyard.protocols.tools.builtins.call_tool import CALL_TOOL
from skillyard.protocols.tools.offers import Room, audience_of, offer
from skillyard.protocols.tools.records import Answer, Builtin, Tool, Turn
from skillyard.sdk.jsonvalues import dumps

_AROUND_THE_TOOLS = 500


async def _run(turn: Turn, arguments: Mapping[str, Any]) -> Answer:
    engine, audience = turn.engine, audience_of(turn.key, turn.request)
    selection = await engine.search.select(
        audience, arguments["query"], limit=int(arguments["limit"]), with_hot=False
    )
    room = Room(
        engine.settings.max_answer_characters - _AROUND_THE_TOOLS, lambda tool: len(dumps(_shown(tool))) + 1
    )
    tools, route_id = await offer(engine, audience, selection, [], room)
    message = (
        f"Run one with {CALL_TOOL}. If none fits, search once more in other words, or tell the user."
        if tools
        else "Nothing matches. Search once more in other words, or in English, or tell the user."
    )
    said = {"tools": [_shown(tool) for tool in tools], "route_id": str(route_id), "message": message}
    return Answer.of(said | ({"note": selection.note} if selection.note else {}))


def _shown(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}


BUILTIN = Builtin(
    Tool(
        "skillyard_search_tools",
        "Search many more tools than are listed here, whenever no listed tool fits the task. "
        f"It gives their names and input schemas, for {CALL_TOOL}. Not for searching the web or documents.",
        {
            "type": "object",
            "properties": {
                "query": {"type": "string", "pattern": r"\S", "description": "One task, in plain words."},
                "limit": {"type": "integer", "minimum": 1, "maximum": 20, "default": 5},
            },
            "required": ["query"],
        },
        read_only=True,
        idempotent=True,
    ),
    _run,
    always_offered=False,
)

"""Calls a skill that a search found. It only renames the call, which is then admitted like any other."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from skillyard.protocols.tools.records import Builtin, Tool, ToolCall, Turn

CALL_TOOL = "skillyard_call_tool"


async def _run(turn: Turn, arguments: Mapping[str, Any]) -> ToolCall:
    route_id = None
    with suppress(ValueError):  # A miscopied id is no reason to refuse the call.
        route_id = UUID(arguments.get("route_id", ""))
    return ToolCall(arguments["name"], arguments.get("arguments", {}), route_id=route_id)


BUILTIN = Builtin(
    Tool(
        CALL_TOOL,
        "Run a tool that skillyard_search_tools found.",
        {
            "type": "object",
            "properties": {
                "name": {"type": "string", "minLength": 1, "description": "The tool's exact name."},
                "arguments": {
                    "type": "object",
                    "additionalProperties": True,
                    "description": "As its input_schema says.",
                },
                "route_id": {"type": "string", "description": "From the search that found it."},
            },
            "required": ["name"],
            # Or a tool's arguments that were written beside its name would be dropped, and it would run without.
            "additionalProperties": False,
        },
    ),
    _run,
    allowance=None,
    always_offered=False,
    passes_on="arguments",
)

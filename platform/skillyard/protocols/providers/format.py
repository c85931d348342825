"""What each provider's format implements, and helpers for reading its tool calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from skillyard.protocols.tools.records import Tool, ToolCall, ToolResult
from skillyard.sdk.jsonvalues import storable

Json = dict[str, Any]

_PLACES = ("arguments", "args", "input", "parameters")


@dataclass(frozen=True, slots=True)
class Format:
    """The return types of `definition` and `result` are what /openapi.json shows."""

    definition: Callable[[Tool], Mapping[str, Any]]
    read: Callable[[Json], ToolCall]  # never raises: a malformed entry gives a call with a `problem`
    result: Callable[[ToolCall, ToolResult], Mapping[str, Any]]


def tool_call(call_id: Any, call: Json, place: str, *, expects_text: bool = False) -> ToolCall:
    """Reads `call`, whose arguments are under the key `place`."""
    call_id = storable(str(call_id)) if isinstance(call_id, str | int) else None
    if not (isinstance(name := call.get("name"), str) and name):
        problem = (
            "This tool call names no tool, so nothing ran. Send it again with a tool's name and arguments."
        )
        return ToolCall("", None, call_id, problem)
    if place not in call and any(map(call.get, _PLACES)):  # or the skill would run with only its defaults
        problem = (
            f"This format has a call's arguments under `{place}`, and these are elsewhere, so nothing ran."
        )
        return ToolCall(storable(name), None, call_id, problem)
    return ToolCall(storable(name), call.get(place, {}), call_id, expects_text=expects_text)


def inside(entry: Json, *names: str) -> Json:
    """The object under the first of `names` that holds one, or else `entry` itself."""
    return next((entry[name] for name in names if isinstance(entry.get(name), dict)), entry)

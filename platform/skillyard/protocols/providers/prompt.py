"""Tools as a compact list for a system prompt."""

from typing import Any

from skillyard.protocols.tools.records import Tool
from skillyard.sdk.jsonvalues import dumps

ADVICE = (
    "Call these tools step by step, and use the results of earlier calls in later ones. "
    "Never answer in a tool's place or make up its result. A ? marks an optional argument."
)
_DEEPEST = 3


def line(tool: Tool) -> str:
    """On one line, so that no description can pose as another tool."""
    return " ".join(f"- {tool.name}({_fields(tool.input_schema, 1)}): {tool.description}".split())


def whole(lines: list[str]) -> str:
    return "\n".join([ADVICE, *lines]) if lines else ""


def _fields(schema: dict[str, Any], depth: int) -> str:
    required = schema.get("required", ())
    return ", ".join(
        f"{name}{'' if name in required else '?'}: {_kind(field, depth)}"
        for name, field in schema.get("properties", {}).items()
    )


def _kind(schema: dict[str, Any], depth: int) -> str:
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return "|".join(map(dumps, choices))
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return "|".join(dict.fromkeys(_kind(branch, depth) for branch in branches))
    if schema.get("properties") and depth < _DEEPEST:
        return f"{{{_fields(schema, depth + 1)}}}"
    kind = schema.get("format") or schema.get("type", "any")
    if kind == "array":
        return f"[{_kind(schema.get('items', {}), depth)}]"
    return "|".join(kind) if isinstance(kind, list) else str(kind)

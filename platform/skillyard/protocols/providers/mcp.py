"""MCP's shapes, for the MCP server and for hosts that want them over plain HTTP."""

from typing import Any

from skillyard.manifest.schemas import OutputSchema
from skillyard.protocols.providers.shape import Format, Json, inside, tool_call
from skillyard.protocols.tools.records import Answer, Tool, ToolCall

CALL_KEY = "skillyard/call_id"
NOTE_KEY = "skillyard/note"

# A client refuses a reply that does not fit the output schema, and a preview must get through.
_NOTICE = {
    "description": "In place of a result that is not given whole here.",
    "properties": {
        "call_id": {"type": "string"},
        "message": {"type": "string"},
        "truncated": {"const": True},
    },
    "required": ["call_id", "message", "truncated"],
}


def is_wrapped(output_schema: Json | None, value: Any = None) -> bool:
    """Clients of the older revision need an object, so anything else goes under `result`."""
    return output_schema.get("type") != "object" if output_schema is not None else not isinstance(value, dict)


def _definition(tool: Tool) -> Json:
    hints = {
        "readOnlyHint": tool.read_only,
        "destructiveHint": not tool.read_only,
        "idempotentHint": tool.idempotent,
    }
    output = {} if tool.output_schema is None else {"outputSchema": _output_schema(tool.output_schema)}
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": tool.input_schema,
        **output,
        "annotations": hints,
    }


def _output_schema(schema: Json) -> Json:
    dialect: Json = {name: schema[name] for name in ("$schema", "$id") if name in schema}
    own = {name: item for name, item in schema.items() if name not in dialect}
    if is_wrapped(schema):
        own = {"properties": {"result": _moved(own, "#/anyOf/0/properties/result")}, "required": ["result"]}
    else:
        own = _moved(own, "#/anyOf/0")
    return {**dialect, "type": "object", "anyOf": [own, _NOTICE]}


def _moved(node: Any, place: str) -> Any:
    """The schema with its references to itself pointing at its new place."""
    if isinstance(node, list):
        return [_moved(item, place) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {name: _moved(item, place) for name, item in node.items()}
    if isinstance(target := node.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    return moved


def _read(entry: Json) -> ToolCall:
    call = inside(entry, "params")
    return tool_call(entry.get("id"), call, "arguments")


def _result(_call: ToolCall, answer: Answer) -> Json:
    result: Json = {"content": answer.blocks_and_notes, "isError": answer.is_error}
    if answer.is_result:
        result["structuredContent"] = _structured(answer)
    elif answer.value is not None and not answer.is_error:
        result["structuredContent"] = answer.value
    elif answer.call and answer.output_schema is not None and not answer.is_error:
        message = "The result is in the content blocks."
        result["structuredContent"] = {"call_id": str(answer.call.id), "message": message, "truncated": True}
    if answer.call:
        result["_meta"] = {CALL_KEY: str(answer.call.id)}
    return result


def _structured(answer: Answer) -> Json:
    schema = answer.output_schema
    wrapped = is_wrapped(schema, answer.value)
    data: Json = {"result": answer.value} if wrapped else answer.value
    if answer.call and answer.call.stale:  # Some hosts show the model this and none of the text.
        noted = data | {NOTE_KEY: " ".join(answer.notes)}
        if wrapped or schema is None or not OutputSchema(schema).problem(noted):
            return noted
    return data


FORMAT = Format(_definition, _read, _result)

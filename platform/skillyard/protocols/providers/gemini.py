"""Google's Gemini API."""

from typing import NotRequired

from typing_extensions import TypedDict

from skillyard.protocols.providers.format import Json, inside, tool_call
from skillyard.protocols.tools.media import PDF, media_of, mention
from skillyard.protocols.tools.records import Tool, ToolCall, ToolResult
from skillyard.sdk.content import text_block
from skillyard.sdk.jsonvalues import dumps

_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", PDF)


class GeminiFunction(TypedDict):
    name: str
    description: str
    parametersJsonSchema: Json


class GeminiFunctionResponse(TypedDict):
    id: NotRequired[str]
    name: str
    response: Json
    parts: NotRequired[list[Json]]


class GeminiPart(TypedDict):
    functionResponse: GeminiFunctionResponse


def definition(tool: Tool) -> GeminiFunction:
    return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.input_schema}


def read_call(entry: Json) -> ToolCall:
    call = inside(entry, "functionCall", "function_call")
    return tool_call(call.get("id"), call, "args")


def write_result(call: ToolCall, result: ToolResult) -> GeminiPart:
    texts, parts = [], []
    for block in result.blocks:
        if (media := media_of(block)) and media.mime_type in _MEDIA_TYPES:
            parts.append({"inlineData": {"mimeType": media.mime_type, "data": media.data}})
        else:
            texts.append(mention(block))
    is_data = result.blocks == [text_block(dumps(result.value))]
    response: Json = {"output": result.value if is_data else "\n".join(texts)}
    if result.is_error:
        notice = dict(result.value)
        response = {"error": notice.pop("error", {}) | notice}
    if result.notes:
        response["note"] = " ".join(result.notes)
    reply = GeminiFunctionResponse(name=call.name or "unknown", response=response)
    if call.id:
        reply["id"] = call.id
    if parts:
        reply["parts"] = parts
    return {"functionResponse": reply}

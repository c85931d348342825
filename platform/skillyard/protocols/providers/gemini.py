"""Google's Gemini API."""

from skillyard.protocols.providers.shape import Format, Json, inside, tool_call
from skillyard.protocols.tools.media import PDF, media_of, mention
from skillyard.protocols.tools.records import Answer, Tool, ToolCall
from skillyard.sdk.content import text_block
from skillyard.sdk.jsonvalues import dumps

_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", PDF)


def _definition(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.input_schema}


def _read(entry: Json) -> ToolCall:
    call = inside(entry, "functionCall", "function_call")
    return tool_call(call.get("id"), call, "args")


def _result(call: ToolCall, answer: Answer) -> Json:
    texts, parts = [], []
    for block in answer.blocks:
        if (media := media_of(block)) and media.mime_type in _MEDIA_TYPES:
            parts.append({"inlineData": {"mimeType": media.mime_type, "data": media.data}})
        else:
            texts.append(mention(block))
    is_data = answer.blocks == [text_block(dumps(answer.value))]
    response: Json = {"output": answer.value if is_data else "\n".join(texts)}
    if answer.is_error:
        said = dict(answer.value)
        response = {"error": said.pop("error", {}) | said}
    if answer.notes:
        response["note"] = " ".join(answer.notes)
    reply = {"id": call.id, "name": call.name or "unknown", "response": response, "parts": parts}
    return {"functionResponse": {name: item for name, item in reply.items() if item}}


FORMAT = Format(_definition, _read, _result)

"""OpenAI's Chat Completions, and the older `function_call` that some compatible servers send."""

from dataclasses import dataclass

from skillyard.protocols.providers.shape import Format, Json, inside, tool_call
from skillyard.protocols.tools.media import mention
from skillyard.protocols.tools.records import Answer, Tool, ToolCall


@dataclass(frozen=True, slots=True)
class _FunctionCall(ToolCall):
    """It has no id, and its result goes by the function's name."""


def _definition(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": {**function, "strict": False}}


def _read(entry: Json) -> ToolCall:
    function = inside(entry, "function", "function_call")
    call = tool_call(entry.get("id"), function, "arguments", expects_text=True)
    is_older = call.id is None and "function" not in entry and call.name
    return _FunctionCall(call.name, call.arguments, expects_text=True) if is_older else call


def _result(call: ToolCall, answer: Answer) -> Json:
    text = "\n".join(map(mention, answer.blocks_and_notes))  # a tool message holds only text
    if isinstance(call, _FunctionCall):
        return {"role": "function", "name": call.name, "content": text}
    return {"role": "tool", "tool_call_id": call.id or "", "content": text}


FORMAT = Format(_definition, _read, _result)

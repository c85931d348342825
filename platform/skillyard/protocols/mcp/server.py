"""MCP's methods, on the official SDK."""

import asyncio
import json
import math
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import mcp_types as types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.server.models import InitializationOptions
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from skillyard.errors import Code, Invalid, SkillyardError, Unavailable
from skillyard.protocols.mcp.calling import call_with_key, call_with_ticket
from skillyard.protocols.mcp.changes import Changes
from skillyard.protocols.mcp.exchange import Exchange
from skillyard.protocols.providers.mcp import FORMAT
from skillyard.protocols.tools.builtins import BUILTINS, SEARCH_BUILTINS, offered_builtins
from skillyard.protocols.tools.listing import callable_skills, tool_of
from skillyard.protocols.tools.media import mention
from skillyard.protocols.tools.records import Answer, ToolCall
from skillyard.sdk.content import text_block
from skillyard.server.engine import OnProgress
from skillyard.store.records import Call

Context = ServerRequestContext[Any]

PAGE_SIZE = 1000

_calling: set[asyncio.Task[Any]] = set()


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


def create_server(changes: Changes) -> Server[Any]:
    server = _Server(
        "skillyard",
        version=version("skillyard"),
        on_list_tools=_list_tools,
        on_call_tool=_call_tool,
        on_subscriptions_listen=changes.listen,
        get_tool_input_schema=lambda _: None,  # no exported schema asks for an Mcp-Param header
    )
    # This drops the SDK's own span: a call's span is the child of the one that its client names.
    server.middleware = [_translate]
    return server


async def _translate(ctx: Context, call_next: CallNext) -> HandlerResult:
    if ctx.method == "tools/call" and ctx.params:
        # The SDK would refuse anything but an object. Admission repairs it, or tells the model how to.
        ctx = replace(ctx, params={**ctx.params, "arguments": {"sent": ctx.params.get("arguments", {})}})
    try:
        return await call_next(ctx)
    except SkillyardError as error:
        code = types.INTERNAL_ERROR if isinstance(error, Unavailable) else types.INVALID_PARAMS
        raise MCPError(code, str(error)) from None


async def _list_tools(ctx: Context, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
    cursor = (params and params.cursor) or "0"
    if not (cursor.isdecimal() and len(cursor) < 10):
        raise Invalid("That is not a cursor from this server. List the tools again without one.")
    turn, start = await _exchange(ctx).turn(ctx.meta or {}), int(cursor)
    skills = await callable_skills(turn.engine, turn.key, turn.request)
    builtins = offered_builtins()
    mode = _exchange(ctx).context(ctx.meta or {}).tools
    if mode == "search" or (mode is None and len(skills) > turn.engine.settings.mcp_max_tools):
        skills = [one for one in skills if one.skill.manifest.exposure == "hot"]
        builtins = [*SEARCH_BUILTINS, *builtins]
    end = start + PAGE_SIZE
    # On the first page, since some clients read no other.
    tools = [*map(tool_of, skills[start:end]), *(() if start else builtins)]
    return types.ListToolsResult(
        tools=[types.Tool.model_validate(FORMAT.definition(tool)) for tool in tools],
        next_cursor=str(end) if end < len(skills) else None,
    )


async def _call_tool(ctx: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
    exchange, asked = _exchange(ctx), ToolCall(params.name, (params.arguments or {})["sent"])
    if (text := exchange.http.state.arguments) is not None:
        asked = replace(asked, arguments=text, expects_text=True)
    # The SDK cancels this handler on a hang-up, which must cut neither admission nor the bookkeeping short.
    task = asyncio.create_task(_answer(ctx, exchange, asked))
    _calling.add(task)
    task.add_done_callback(_calling.discard)
    try:
        answer = await asyncio.shield(task)
    except asyncio.CancelledError:
        exchange.gone.set()
        raise
    if answer is None:
        raise MCPError(types.INTERNAL_ERROR, "The client hung up.")
    match answer.value:
        case {"status": "rejected", "error": {"code": Code.UNKNOWN_SKILL, "message": message}}:
            if answer.is_error and asked.name not in BUILTINS:
                raise MCPError(types.INVALID_PARAMS, message)
    try:
        return types.CallToolResult.model_validate(FORMAT.result(asked, answer))
    except ValidationError:  # a skill wrote a block by hand, with something in it that MCP does not allow
        plain = replace(answer, blocks=[text_block(mention(block)) for block in answer.blocks])
        return types.CallToolResult.model_validate(FORMAT.result(asked, plain))


async def _answer(ctx: Context, exchange: Exchange, asked: ToolCall) -> Answer | None:
    meta = ctx.meta or {}
    turn = await exchange.turn(meta)
    if idempotency_key := exchange.context(meta).idempotency_key:
        return await call_with_key(turn, asked, idempotency_key, _reporting(ctx))
    holder, is_modern = exchange.holder(ctx.request_id), ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
    return await call_with_ticket(exchange, turn, asked, holder, _reporting(ctx), hang_up_cancels=is_modern)


def _reporting(ctx: Context) -> OnProgress:
    highest = -math.inf

    async def report(call: Call) -> None:
        nonlocal highest
        progress = json.loads(call.progress or "{}")
        if progress["done"] > highest:  # MCP's progress only rises, and a retry starts again
            highest = progress["done"]
            await ctx.session.report_progress(highest, progress["total"], progress["message"])

    return report


def _exchange(ctx: Context) -> Exchange:
    assert ctx.request
    exchange: Exchange = ctx.request.state.exchange
    return exchange

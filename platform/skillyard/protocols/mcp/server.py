"""MCP's methods, on the official SDK, and the session, request and user that a client's host names."""

import asyncio
import hashlib
import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, Literal
from uuid import UUID

import mcp_types as types
from fastapi import Request
from fastapi.sse import format_sse_event
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import ListenHandler
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel, Json, ValidationError
from starlette.types import Send

from skillyard.auth.keys import Key, TokenUser
from skillyard.calls.files import LINK_SECONDS, Files
from skillyard.calls.requests import Requests, Scope
from skillyard.calls.submissions import Digests
from skillyard.common.settings import Settings
from skillyard.common.traces import given_in
from skillyard.errors import Code, Invalid, SkillyardError, Unavailable
from skillyard.manifest.code import RUN_CODE
from skillyard.protocols.http.bodies import Label
from skillyard.protocols.mcp import elicitation
from skillyard.protocols.mcp.progress import follower_of
from skillyard.protocols.mcp.resends import ResendTracker
from skillyard.protocols.providers.mcp import NOTE_KEY, definition, write_result
from skillyard.protocols.tools.builtins import BUILTINS, RESULT_BUILTINS, SEARCH_BUILTINS, SEARCH_FUNCTIONS
from skillyard.protocols.tools.functions import code_tools
from skillyard.protocols.tools.listing import callable_skills, search_note, tool_of
from skillyard.protocols.tools.media import mention
from skillyard.protocols.tools.records import ToolCall, ToolContext, ToolResult
from skillyard.protocols.tools.results import GET_CALL
from skillyard.protocols.tools.running import ToolRunner
from skillyard.registry.catalog import Catalog
from skillyard.sdk.content import Block, text_block
from skillyard.store import lookups
from skillyard.store.files import StoredFile
from skillyard.store.records import Call

SdkContext = ServerRequestContext[Any]

PAGE_SIZE = 1000
# A host hands the list on to a provider, and OpenAI refuses more than this.
HOSTS_MAX_TOOLS = 128

CLIENT_HEADER = "mcp-session-id"


class HostOptions(BaseModel):
    """Each comes from the header `Skillyard-Name` or from `skillyard/name` in `_meta`, never from the model."""

    session: UUID | None = None
    request: UUID | None = None
    tenant: Label | None = None
    user: Label | None = None
    context: dict[str, Any] | Json[dict[str, Any]] | None = None
    idempotency_key: Label | None = None
    tools: Literal["all", "search", "code"] | None = None  # by default, as the catalogue's size suggests


@dataclass(slots=True)
class McpRequest:
    """One HTTP request from an MCP client."""

    key: Key
    http: Request
    send: Send
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)
    large_arguments: str | None = None  # as JSON text, taken out of the message before the SDK parses it

    @property
    def client(self) -> str | None:
        return self.http.headers.get(CLIENT_HEADER)

    def holder(self, digests: Digests, request_id: Any) -> bytes:
        """Identifies one JSON-RPC request. Every orchestrator computes the same value if the client has an id."""
        return digests.of([self.key.sender, self.client or secrets.token_hex(), str(request_id)])

    def relay_name(self, digests: Digests, request_id: Any) -> UUID:
        """What the response to a request of the server's is relayed under. No other client can name it."""
        return UUID(bytes=self.holder(digests, ["response", request_id])[:16])

    def options(self, meta: Mapping[str, Any]) -> HostOptions:
        in_meta = {name.lower().replace("/", "-").replace("_", "-"): value for name, value in meta.items()}
        given = {}
        for name in HostOptions.model_fields:
            header = _header(name)
            sent, named = self.http.headers.get(header), in_meta.get(header.lower())
            sent = sent and sent.encode("latin-1").decode(errors="backslashreplace")
            # A gateway may have set the header to confine its client.
            if sent and named not in (None, sent):
                raise Invalid(f"The header {header} and _meta disagree. Send one of them.")
            given[name] = sent or named
        if self.http.query_params.get("code") == "true":  # for clients that can only be given a URL
            given["tools"] = given["tools"] or "code"
        try:
            options = HostOptions(**given)
        except ValidationError as error:
            first = error.errors()[0]
            raise Invalid(f"{_header(str(first['loc'][0]))}: {first['msg']}") from None
        return _confined(options, self.key.token) if self.key.token else options


def _confined(options: HostOptions, token: TokenUser) -> HostOptions:
    """A token's holder is the end user, who is not trusted as a host is. A session or a request could be anyone's."""
    fixed = {
        "user": token.user_id,
        "tenant": token.tenant_id,
        "context": None,
        "session": None,
        "request": None,
    }
    for name, value in fixed.items():
        if getattr(options, name) not in (None, value):
            raise Invalid(
                f"{_header(name)} cannot be chosen with an access token. Leave it out, in _meta too."
            )
    if options.idempotency_key:  # These are unique by caller, and all the users share one.
        whose = json.dumps([token.tenant_id, token.user_id, options.idempotency_key])
        fixed["idempotency_key"] = f"token:{hashlib.sha256(whose.encode()).hexdigest()}"
    return options.model_copy(update=fixed)


def _header(name: str) -> str:
    return f"Skillyard-{name.replace('_', '-').title()}"


@dataclass(frozen=True)
class McpMethods:
    settings: Settings
    catalog: Catalog
    digests: Digests
    requests: Requests
    tools: ToolRunner
    resends: ResendTracker
    files: Files
    _running: set[asyncio.Task[Any]] = field(default_factory=set)

    async def list_tools(
        self, ctx: SdkContext, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        cursor = (params and params.cursor) or "0"
        if not (cursor.isdecimal() and len(cursor) < 10):
            raise Invalid("That is not a cursor from this server. List the tools again without one.")
        options, context = await self._context(ctx, RUN_CODE)
        skills = await callable_skills(self.catalog, context.key, context.request)
        builtins = [*RESULT_BUILTINS]
        most, note = max(HOSTS_MAX_TOOLS, self.settings.mcp_max_tools + len(builtins)), None
        if options.tools == "code":
            # Some clients cut a long description short, so the search is always there.
            builtins, _ = await code_tools(
                self.catalog, context.request, SEARCH_FUNCTIONS, builtins, None, skills, True
            )
            skills = []
        elif options.tools == "search" or (
            options.tools is None and len(skills) > self.settings.mcp_max_tools
        ):
            builtins, count = [*SEARCH_BUILTINS, *builtins], len(skills)
            skills = [one for one in skills if one.skill.manifest.exposure == "hot"][: most - len(builtins)]
            note = search_note(count, len(skills))
        start, end = int(cursor), int(cursor) + PAGE_SIZE
        # The built-in tools are on the first page, since some clients read no other.
        tools = [*map(tool_of, skills[start:end]), *(() if start else builtins)]
        return types.ListToolsResult(
            tools=[types.Tool.model_validate(definition(tool)) for tool in tools],
            next_cursor=str(end) if end < len(skills) else None,
            _meta={NOTE_KEY: note} if note else None,
        )

    async def call_tool(
        self, ctx: SdkContext, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        sent, asked = _request_of(ctx), ToolCall(params.name, (params.arguments or {})["sent"])
        if sent.large_arguments is not None:
            asked = replace(asked, arguments=sent.large_arguments, expects_text=True)
        # The SDK cancels this handler on a hang-up, which must not interrupt admission or the record of resends.
        task = asyncio.create_task(self._converse(ctx, params, asked))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            result = await asyncio.shield(task)
        except asyncio.CancelledError:
            sent.hung_up.set()
            raise
        if result is None:
            raise MCPError(types.INTERNAL_ERROR, "The client hung up.")
        if isinstance(result, types.InputRequiredResult):
            return result
        match result.value:
            case {"status": "rejected", "error": {"code": Code.UNKNOWN_SKILL, "message": message}}:
                if result.is_error and asked.name not in BUILTINS:
                    raise MCPError(types.INVALID_PARAMS, message)
        with suppress(Unavailable):  # An error now would invite the client to repeat a call that has run.
            links = [await self._link(file) for file in result.files]
            result = replace(result, blocks=[*result.blocks, *links])
        try:
            return types.CallToolResult.model_validate(write_result(asked, result))
        except ValidationError:  # The skill returned a content block that MCP does not allow.
            plain = replace(result, blocks=[text_block(mention(block)) for block in result.blocks])
            return types.CallToolResult.model_validate(write_result(asked, plain))

    async def _link(self, file: StoredFile) -> Block:
        """An MCP host has no backend that could make its user a download link."""
        url, expires_at = await self.files.link(file, LINK_SECONDS)
        return {
            "type": "resource_link",
            "uri": url,
            "name": file.name,
            "mimeType": file.type,
            "size": file.size,
            "description": f"The user can download it until {expires_at:%H:%M} UTC. {GET_CALL} gives a new link.",
            "annotations": {"audience": ["user"]},
        }

    async def _converse(
        self, ctx: SdkContext, params: types.CallToolRequestParams, asked: ToolCall
    ) -> ToolResult | types.InputRequiredResult | None:
        """Runs the call, and has the client ask the user for whatever it waits for."""
        sent, is_modern = _request_of(ctx), ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
        declared = ctx.session.client_capabilities
        offered = declared and declared.elicitation if is_modern else elicitation.offered_by(sent.client)
        while True:
            result, may_ask = await self._respond(ctx, params, asked)
            call = result.call if result and may_ask else None
            if not (offered and call and (needed := elicitation.request_for(call, offered))):
                return result
            if is_modern:
                return needed
            request = elicitation.as_request(needed, request_id := secrets.token_hex(16))
            event = format_sse_event(event="message", data_str=request)
            await sent.send({"type": "http.response.body", "body": event, "more_body": True})
            name = sent.relay_name(self.digests, request_id)
            if not (
                given := await elicitation.responses(self.tools.notifications, name, sent.hung_up.is_set)
            ):
                return result
            params = params.model_copy(
                update={"request_state": needed.request_state, "input_responses": given}
            )

    async def _respond(
        self, ctx: SdkContext, params: types.CallToolRequestParams, asked: ToolCall
    ) -> tuple[ToolResult | None, bool]:
        """The result, and whether the user may be asked for what it waits for. They are not asked twice in a row."""
        if params.request_state is None:
            return await self._run(ctx, asked), True
        look, answer, is_connecting = elicitation.resumed(params)
        result = await self._run(ctx, answer or look)
        if result and answer and result.call is None:  # The answer was refused, so the model takes over.
            now = await self._run(ctx, look)
            return now and replace(now, notes=(*now.notes, *map(mention, result.blocks))), False
        if result and result.call and is_connecting:
            if not await self._connected(result.call):
                return result, False
            return await self._run(ctx, look), True
        return result, answer is not None

    async def _connected(self, call: Call) -> bool:
        """Gives the user time to consent. Whether the call has then stopped waiting for that."""
        until, notifications = time.monotonic() + self.settings.mcp_wait_seconds, self.tools.notifications
        link = json.loads(call.waiting_for or "{}").get("url")
        async with notifications.watch_call(call) as watch:
            while link and link in (call.waiting_for or ""):
                if time.monotonic() >= until or notifications.is_closing:
                    return False
                await watch.changed()
                call = await lookups.brief(self.tools.database, call.id)
        return True

    async def _run(self, ctx: SdkContext, asked: ToolCall) -> ToolResult | None:
        """None if the client hung up first."""
        sent, (options, context) = _request_of(ctx), await self._context(ctx, asked.name)
        wait, follower = self.settings.mcp_wait_seconds, follower_of(ctx)
        if options.idempotency_key:  # The host says which calls are resends, and a hang-up cancels nothing.
            started = await self.tools.start(context, asked, options.idempotency_key)
            return await self.tools.finish(started, wait, follower)
        pending = await self.resends.begin(context, asked, sent.holder(self.digests, ctx.request_id))
        started = await self.tools.start(context, asked, pending.idempotency_key)
        finishing = asyncio.create_task(self.tools.finish(started, wait, follower))
        hanging_up = asyncio.create_task(sent.hung_up.wait())
        try:
            await asyncio.wait([finishing, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            finishing.cancel()
            hanging_up.cancel()
        if not sent.hung_up.is_set():
            return await self.resends.deliver(pending, finishing.result())
        # Only the newer revision of MCP says that hanging up cancels a request.
        cancels = ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
        await (self.resends.cancel if cancels else self.resends.release)(pending.holder)
        return None

    async def _context(self, ctx: SdkContext, tool: str) -> tuple[HostOptions, ToolContext]:
        """With the request that a call of `tool` would belong to."""
        sent, meta = _request_of(ctx), ctx.meta or {}
        options = sent.options(meta)
        scope = Scope(
            request_id=options.request,
            session_id=options.session,
            tenant_id=options.tenant,
            user_id=options.user,
            context=options.context,
            has_program=tool == RUN_CODE,
        )
        request = await self.requests.for_scope(sent.key, scope)
        if options.request is None:
            # With no request to hold a budget, calls count in a sliding window for the user, or else the session.
            asker = ["user", request.user_id] if request.user_id else ["session", request.session_id]
            request.window = self.digests.of([sent.key.caller, request.tenant_id, asker])
        attributes = {
            "mcp.method.name": "tools/call",
            "mcp.protocol.version": ctx.protocol_version,
            "mcp.session.id": sent.client,
            "jsonrpc.request.id": ctx.request_id,
        }
        traceparent = given_in(meta) or given_in(sent.http.headers)
        return options, ToolContext(sent.key, request, traceparent, span_attributes=attributes)


class _SdkServer(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


def create_server(methods: McpMethods, listen: ListenHandler) -> Server[Any]:
    server = _SdkServer(
        "skillyard",
        version=version("skillyard"),
        on_list_tools=methods.list_tools,
        on_call_tool=methods.call_tool,
        on_subscriptions_listen=listen,
        get_tool_input_schema=lambda _: None,  # no exported schema asks for an Mcp-Param header
    )
    # This replaces the SDK's tracing middleware, so that a call's span is a direct child of its client's.
    server.middleware = [_translate]
    return server


async def _translate(ctx: SdkContext, call_next: CallNext) -> HandlerResult:
    if ctx.method == "tools/call" and ctx.params:
        # The SDK refuses arguments that are not an object. Wrapped, they reach admission, which repairs or explains.
        ctx = replace(ctx, params={**ctx.params, "arguments": {"sent": ctx.params.get("arguments", {})}})
    try:
        return await call_next(ctx)
    except SkillyardError as error:
        code = types.INTERNAL_ERROR if isinstance(error, Unavailable) else types.INVALID_PARAMS
        raise MCPError(code, str(error)) from None


def _request_of(ctx: SdkContext) -> McpRequest:
    assert ctx.request
    sent: McpRequest = ctx.request.state.mcp
    return sent

"""The mcp runtime: calls one tool of a server that is kept from call to call."""

import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import anyio
import httpx2
from anyio.abc import TaskStatus
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from skillyard.errors import Retry, SkillError
from skillyard.manifest.placeholders import TextTemplate, Values
from skillyard.sdk.content import Content
from skillyard.sdk.context import Context
from skillyard_worker.runtimes import BLOCKED_ADDRESS, ToolFailed, is_blocked_address
from skillyard_worker.runtimes.http import fill_headers, fill_url, refusal
from skillyard_worker.runtimes.programs import could_not_start
from skillyard_worker.runtimes.tools import ExternalTool, fill_env, quote_output

_PING_SECONDS = 5
_CONNECT_SECONDS = 10
_MAX_EVENT_BYTES = 32 * 1024 * 1024
_NOT_RUN = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)

Progress = Callable[[float, float | None, str | None], Awaitable[None]]


class StaleConnection(Exception):
    """The server is gone or has forgotten this connection, and did not take the request."""


@dataclass(frozen=True)
class McpAddress:
    """Where a server is, with its secrets filled in."""

    command: list[str]
    cwd: str
    env: dict[str, str] = field(repr=False)
    url: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, execute: Mapping[str, Any], values: Values, cwd: str, home: str) -> Self:
        return cls(
            [TextTemplate(word).literals[0] for word in execute["command"]],
            cwd,
            {**os.environ, "HOME": home, "TMPDIR": home, **fill_env(execute["env"], values)},
            execute["url"] and fill_url(execute["url"], values),
            fill_headers(execute["headers"], values),
        )


class McpConnection:
    """A connection that outlives a call, and knows whether a request reached the server.

    Its methods block. The SDK's tasks run on the portal's thread, so the end of a call does not cancel them.
    """

    def __init__(self, portal: BlockingPortal, address: McpAddress, deadline: float) -> None:
        self._portal, self.address = portal, address
        self._answer: httpx2.Response | None = None
        # Time out before the watchdog would, since only a connect timeout proves that nothing was sent.
        seconds = (deadline - time.time()) * 0.7
        try:
            self._task, (self._client, self._scope) = portal.start_task(self._hold, seconds)
        except Exception as error:
            raise self._unreachable(_innermost(error), seconds) from error

    def close(self) -> None:
        self._portal.call(self._scope.cancel)
        with suppress(Exception):
            self._task.result()

    def tools(self) -> list[dict[str, Any]]:
        found: list[types.Tool] = []
        cursor = None
        while True:
            page = self._portal.call(lambda cursor: self._client.list_tools(cursor=cursor), cursor)
            found += page.tools
            if not (cursor := page.next_cursor):
                return [tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in found]

    def call(
        self, tool: str, arguments: dict[str, Any], progress: Progress, deadline: float
    ) -> dict[str, Any]:
        if self._task.done() or not (self.address.url or self._portal.call(self._answers, deadline)):
            raise StaleConnection
        self._answer = None
        try:
            result: types.CallToolResult = self._portal.call(
                self._client.call_tool, tool, arguments, None, progress
            )
        except MCPError as error:
            raise self._failure(error) from error
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)

    async def _hold(
        self, seconds: float, *, task_status: TaskStatus[tuple[Client, anyio.CancelScope]]
    ) -> None:
        with anyio.CancelScope(deadline=anyio.current_time() + seconds) as scope:
            async with AsyncExitStack() as stack:
                try:
                    client = await stack.enter_async_context(self._connect("auto"))
                except* ConnectionClosedError:
                    # Some older servers exit when the first message is not `initialize`.
                    client = await stack.enter_async_context(self._connect("legacy"))
                scope.deadline = float("inf")
                task_status.started((client, scope))
                await anyio.sleep_forever()
        raise TimeoutError

    @asynccontextmanager
    async def _connect(self, mode: Literal["auto", "legacy"]) -> AsyncIterator[Client]:
        address = self.address
        async with AsyncExitStack() as stack:
            if address.url:
                http = httpx2.AsyncClient(
                    headers=address.headers,
                    timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
                    event_hooks={"response": [self._note]},
                )
                transport = streamable_http_client(
                    address.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=_MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,
                )
            else:
                program, *words = address.command
                server = StdioServerParameters(command=program, args=words, env=address.env, cwd=address.cwd)
                transport = stdio_client(server, sys.stderr)
            yield await stack.enter_async_context(Client(transport, mode=mode, validate_tool_results=False))

    async def _note(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._answer = response

    async def _answers(self, deadline: float) -> bool:
        """Pings a stdio server. Otherwise one that was already dead would seem to have died during the call."""
        with anyio.move_on_after(min(_PING_SECONDS, (deadline - time.time()) / 4)):
            try:
                await self._client.session.send_request(types.PingRequest(), types.EmptyResult)
            except MCPError as error:  # The newest revision has no ping, and a refusal is an answer too.
                return not isinstance(error, ConnectionClosedError)
            return True
        return False

    def _failure(self, error: MCPError) -> Exception:
        answer, message = self._answer, f"The MCP server answered: {error.message}"
        could_not_connect = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        if (could_not_connect and answer is None) or isinstance(error, SessionNotFoundError):
            return StaleConnection()
        if isinstance(error, ConnectionClosedError):
            return ToolFailed("The request was sent, but the MCP server went away before it answered.")
        if answer is not None and answer.is_error:
            message = f"The MCP server answered {answer.status_code}: {error.message}"
            return refusal(answer.status_code, answer.headers.get("Retry-After"), message)
        return SkillError(message) if error.code in _NOT_RUN else ToolFailed(message)

    def _unreachable(self, error: BaseException, seconds: float) -> Retry | SkillError:
        if is_blocked_address(error):
            return SkillError(BLOCKED_ADDRESS)
        if isinstance(error, TimeoutError):
            return Retry(
                f"The MCP server was not ready within {seconds:.3g} s. Raise execute.timeout_seconds."
            )
        if not self.address.url:
            if isinstance(error, OSError):
                return could_not_start(self.address.command[0], error)
            return Retry(f"The MCP server did not start ({error}). Its output is in the attempt's log.")
        if (answer := self._answer) is not None and not answer.is_success:
            message = f"The MCP server answered {answer.status_code}. Check its address and credentials."
            after = getattr(refusal(answer.status_code, answer.headers.get("Retry-After"), ""), "after", None)
            return Retry(message, after=after)
        return Retry(f"The MCP server could not be reached ({error}).")


def _innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def list_tools(ctx: Context, execute: dict[str, Any]) -> list[dict[str, Any]]:
    """For `skillyard import mcp`, which runs it as a skill."""
    secrets = {f"secrets.{name}": ctx.secret(name) for name in execute["secrets"]}
    address = McpAddress.of(execute, secrets, os.getcwd(), os.getcwd())
    with (
        start_blocking_portal() as portal,
        closing(McpConnection(portal, address, ctx.deadline.timestamp())) as server,
    ):
        return server.tools()


class McpTool(ExternalTool):
    keeps_state = keeps_processes = True

    def __init__(self, bundle: str, manifest: dict[str, Any]) -> None:
        super().__init__(bundle, manifest)
        self._server: McpConnection | None = None
        self._until_killed = ExitStack()

    def run(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        values = self.values(ctx, arguments)
        result = self._call(ctx, McpAddress.of(self.execute, values, self.bundle, self._home), arguments)
        blocks, structured = result["content"], result.get("structuredContent")
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        if result.get("isError"):
            message = quote_output("\n".join(texts), values) or "The tool failed and did not say why."
            raise SkillError(message) if self.execute["errors_change_nothing"] else self.reported(message)
        if len(texts) < len(blocks) or (len(texts) > 1 and structured is None):
            return Content(*blocks, structured=structured)
        return structured if structured is not None else next(iter(texts), None)

    def _call(self, ctx: Context, address: McpAddress, arguments: dict[str, Any]) -> dict[str, Any]:
        async def progress(done: float, total: float | None, message: str | None) -> None:
            ctx.progress(done, total, message)

        deadline = ctx.deadline.timestamp()
        if self._server and self._server.address == address:  # It differs once a secret is rotated.
            with suppress(StaleConnection):
                return self._server.call(self.execute["tool"], arguments, progress, deadline)
        if stale := self._server:
            self._server = None
            stale.close()
        self._server = McpConnection(self._portal, address, deadline)
        try:
            return self._server.call(self.execute["tool"], arguments, progress, deadline)
        except StaleConnection:
            raise Retry("The MCP server went away before it was asked.") from None

    # Both are made on first use, in the runner: a thread would not survive the fork.
    @cached_property
    def _portal(self) -> BlockingPortal:
        return self._until_killed.enter_context(start_blocking_portal())

    @cached_property
    def _home(self) -> str:
        """Beside the scratch directory, so that it outlasts a call and goes with the runner."""
        return tempfile.mkdtemp(prefix="", dir=os.path.dirname(os.getcwd()))


load = McpTool

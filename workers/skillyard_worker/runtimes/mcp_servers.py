"""A connection to an MCP server that outlives a call, and knows whether a request got as far as the server."""

import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import anyio
import httpx2
from anyio.abc import TaskStatus
from anyio.from_thread import BlockingPortal
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from skillyard.errors import Retry, SkillError
from skillyard.manifest.placeholders import TextTemplate, Values
from skillyard_worker.isolation.sandbox.refusals import BLOCKED_ADDRESS, is_blocked_address
from skillyard_worker.runtimes import ToolFailed
from skillyard_worker.runtimes.http_replies import refusal
from skillyard_worker.runtimes.http_requests import fill_headers, fill_url
from skillyard_worker.runtimes.programs import could_not_start

_PING_SECONDS = 5
_CONNECT_SECONDS = 10
_MAX_EVENT_BYTES = 32 * 1024 * 1024
_NOT_RUN = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)

Progress = Callable[[float, float | None, str | None], Awaitable[None]]


class Stale(Exception):
    """The server is gone or has forgotten this connection, and did not take the request."""


@dataclass(frozen=True)
class Address:
    """Where a server is, with its secrets filled in."""

    command: list[str]
    cwd: str
    env: dict[str, str] = field(repr=False)
    url: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, execute: Mapping[str, Any], values: Values, cwd: str, home: str) -> Self:
        variables = {name: TextTemplate(text).text(values) for name, text in execute["env"].items()}
        given = {name: text for name, text in variables.items() if text is not None}
        return cls(
            [TextTemplate(word).literals[0] for word in execute["command"]],
            cwd,
            {**os.environ, "HOME": home, "TMPDIR": home, **given},
            execute["url"] and fill_url(execute["url"], values),
            fill_headers(execute["headers"], values),
        )


class Server:
    """Its methods block. The SDK's tasks live on the portal's thread, where no call's end cancels them."""

    def __init__(self, portal: BlockingPortal, address: Address, deadline: float) -> None:
        self._portal, self.address = portal, address
        self._answer: httpx2.Response | None = None
        # Giving up before the watchdog does keeps it known that nothing was sent.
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
            raise Stale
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
        """A write to a dead server's pipe looks like a death during the call, so it is asked first."""
        with anyio.move_on_after(min(_PING_SECONDS, (deadline - time.time()) / 4)):
            try:
                await self._client.session.send_request(types.PingRequest(), types.EmptyResult)
            except MCPError as error:  # The newest revision has no ping, and a refusal is an answer too.
                return not isinstance(error, ConnectionClosedError)
            return True
        return False

    def _failure(self, error: MCPError) -> Exception:
        answer, message = self._answer, f"The MCP server answered: {error.message}"
        was_refused = (
            isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout) and answer is None
        )
        if was_refused or isinstance(error, SessionNotFoundError):
            return Stale()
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

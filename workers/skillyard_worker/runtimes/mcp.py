"""The mcp runtime: calls one tool of a server that is kept from call to call."""

import os
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from skillyard.errors import Retry, SkillError
from skillyard.sdk.content import Content
from skillyard.sdk.context import Context
from skillyard_worker.runtimes import Entry
from skillyard_worker.runtimes.mcp_servers import Address, Server, Stale
from skillyard_worker.runtimes.tools import Tool, quote


def load(bundle: str, manifest: dict[str, Any]) -> Entry:
    return McpTool(bundle, manifest)


def list_tools(ctx: Context, execute: dict[str, Any]) -> list[dict[str, Any]]:
    """For `skillyard import mcp`, which runs it as a skill."""
    secrets = {f"secrets.{name}": ctx.secret(name) for name in execute["secrets"]}
    address = Address.of(execute, secrets, os.getcwd(), os.getcwd())
    with (
        start_blocking_portal() as portal,
        closing(Server(portal, address, ctx.deadline.timestamp())) as server,
    ):
        return server.tools()


class McpTool(Tool):
    keeps_state = keeps_processes = True

    def __init__(self, bundle: str, manifest: dict[str, Any]) -> None:
        super().__init__(bundle, manifest)
        self._server: Server | None = None
        self._until_killed = ExitStack()

    def run(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        values = self.values(ctx, arguments)
        result = self._call(ctx, Address.of(self.execute, values, self.bundle, self._home), arguments)
        blocks, structured = result["content"], result.get("structuredContent")
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        if result.get("isError"):
            message = quote("\n".join(texts), values) or "The tool failed and did not say why."
            raise SkillError(message) if self.execute["errors_change_nothing"] else self.reported(message)
        if len(texts) < len(blocks) or (len(texts) > 1 and structured is None):
            return Content(*blocks, structured=structured)
        return structured if structured is not None else next(iter(texts), None)

    def _call(self, ctx: Context, address: Address, arguments: dict[str, Any]) -> dict[str, Any]:
        async def progress(done: float, total: float | None, message: str | None) -> None:
            ctx.progress(done, total, message)

        deadline = ctx.deadline.timestamp()
        if self._server and self._server.address == address:  # It differs once a secret is rotated.
            with suppress(Stale):
                return self._server.call(self.execute["tool"], arguments, progress, deadline)
        if stale := self._server:
            self._server = None
            stale.close()
        self._server = Server(self._portal, address, deadline)
        try:
            return self._server.call(self.execute["tool"], arguments, progress, deadline)
        except Stale:
            raise Retry("The MCP server went away before it was asked.") from None

    # Both are made on first use, in the runner: a thread would not survive the fork.
    @cached_property
    def _portal(self) -> BlockingPortal:
        return self._until_killed.enter_context(start_blocking_portal())

    @cached_property
    def _home(self) -> str:
        """Beside the scratch directory, so that it outlasts a call and goes with the runner."""
        return tempfile.mkdtemp(prefix="", dir=os.path.dirname(os.getcwd()))

"""One HTTP exchange with an MCP client, and what its host says about where its calls belong."""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import UUID

from fastapi import Request
from pydantic import BaseModel, ValidationError

from skillyard.auth.keys import Key
from skillyard.calls.requests import Scope
from skillyard.errors import Invalid
from skillyard.protocols.http.bodies import Label
from skillyard.protocols.tools.records import Turn
from skillyard.server.engine import Engine

CLIENT_HEADER = "mcp-session-id"


class Context(BaseModel):
    """Each comes from the header `Skillyard-Name` or from `skillyard/name` in `_meta`, never from the model."""

    session: UUID | None = None
    request: UUID | None = None
    user: Label | None = None
    idempotency_key: Label | None = None
    tools: Literal["all", "search"] | None = None  # by default, as the catalogue's size suggests


@dataclass(frozen=True, slots=True)
class Exchange:
    engine: Engine
    key: Key
    http: Request
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def client(self) -> str | None:
        return self.http.headers.get(CLIENT_HEADER)

    def holder(self, request_id: Any) -> bytes:
        """Names one JSON-RPC request, alike on every orchestrator if its client has an id."""
        return self.engine.digests.of([self.key.caller, self.client or secrets.token_hex(), str(request_id)])

    def context(self, meta: Mapping[str, Any]) -> Context:
        in_meta = {name.lower().replace("/", "-").replace("_", "-"): value for name, value in meta.items()}
        given = {}
        for name in Context.model_fields:
            header = _header(name)
            sent, named = self.http.headers.get(header), in_meta.get(header.lower())
            sent = sent and sent.encode("latin-1").decode(errors="backslashreplace")
            # A gateway may have set the header to confine its client.
            if sent and named not in (None, sent):
                raise Invalid(f"The header {header} and _meta disagree. Send one of them.")
            given[name] = sent or named
        try:
            return Context(**given)
        except ValidationError as error:
            first = error.errors()[0]
            raise Invalid(f"{_header(str(first['loc'][0]))}: {first['msg']}") from None

    async def turn(self, meta: Mapping[str, Any]) -> Turn:
        context = self.context(meta)
        request = await self.engine.requests.for_scope(
            self.key, Scope(context.request, context.session, context.user)
        )
        if context.request is None:
            # Without a user, a session is the best sign of who is asking.
            asker = ["user", request.user_id] if request.user_id else ["session", request.session_id]
            request.window = self.engine.digests.of([self.key.caller, asker])
        traceparent = meta.get("traceparent")
        if not isinstance(traceparent, str):
            traceparent = self.http.headers.get("traceparent")
        return Turn(self.engine, self.key, request, traceparent)


def _header(name: str) -> str:
    return f"Skillyard-{name.replace('_', '-').title()}"

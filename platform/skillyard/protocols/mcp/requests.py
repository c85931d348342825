"""One HTTP request from an MCP client, with the session, request and user that its host names."""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import UUID

from fastapi import Request
from pydantic import BaseModel, ValidationError

from skillyard.auth.keys import Key
from skillyard.calls.submissions import Digests
from skillyard.errors import Invalid
from skillyard.protocols.http.bodies import Label

CLIENT_HEADER = "mcp-session-id"


class HostOptions(BaseModel):
    """Each comes from the header `Skillyard-Name` or from `skillyard/name` in `_meta`, never from the model."""

    session: UUID | None = None
    request: UUID | None = None
    user: Label | None = None
    idempotency_key: Label | None = None
    tools: Literal["all", "search"] | None = None  # by default, as the catalogue's size suggests


@dataclass(slots=True)
class McpRequest:
    key: Key
    http: Request
    hung_up: asyncio.Event = field(default_factory=asyncio.Event)
    large_arguments: str | None = None  # as JSON text, taken out of the message before the SDK parses it

    @property
    def client(self) -> str | None:
        return self.http.headers.get(CLIENT_HEADER)

    def holder(self, digests: Digests, request_id: Any) -> bytes:
        """Identifies one JSON-RPC request. Every orchestrator computes the same value if the client has an id."""
        return digests.of([self.key.caller, self.client or secrets.token_hex(), str(request_id)])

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
        try:
            return HostOptions(**given)
        except ValidationError as error:
            first = error.errors()[0]
            raise Invalid(f"{_header(str(first['loc'][0]))}: {first['msg']}") from None


def _header(name: str) -> str:
    return f"Skillyard-{name.replace('_', '-').title()}"

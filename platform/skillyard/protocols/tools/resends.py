"""Calls that a model made in one reply. They share a request, and one idempotency key covers them all."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.calls.requests import Request, Scope
from skillyard.calls.submissions import Digests
from skillyard.errors import Conflict, TooLarge
from skillyard.sdk.jsonvalues import dumps
from skillyard.store.database import Row
from skillyard.store.records import new_id

if TYPE_CHECKING:
    from skillyard.server.engine import Engine


@dataclass(frozen=True, slots=True)
class Batch:
    request: Request
    id: UUID | None = None  # None without an idempotency key
    # What its rejected calls were told, by position; None until all have been through admission.
    refusals: dict[str, Any] | None = None

    @classmethod
    async def open(
        cls,
        engine: "Engine",
        key: Key,
        scope: Scope,
        fingerprint: bytes,
        idempotency_key: str | None,
        traceparent: str | None,
    ) -> Self:
        """Sent again with its key, it is the same batch in the same request."""
        if idempotency_key is None:
            return cls(await _stored_request(engine, key, scope, traceparent))
        known = {"caller": key.caller, "key": idempotency_key, "fingerprint": fingerprint}
        sql = "SELECT * FROM batches WHERE caller = %(caller)s AND idempotency_key = %(key)s"
        request = None
        if (row := await engine.database.fetch_one(sql, known)) is None:
            request = await _stored_request(engine, key, scope, traceparent)
            row = await _insert(engine, {**known, "id": new_id(), "request_id": request.id})
        if row["fingerprint"] != fingerprint:
            raise Conflict("This idempotency key was already used for another batch. Use a new key for each.")
        if request is None or request.id != row["request_id"]:
            request = await engine.requests.for_scope(key, replace(scope, request_id=row["request_id"]))
        return cls(request, row["id"], row["refusals"] and json.loads(row["refusals"]))

    def key_at(self, position: int) -> str | None:
        return f"batch:{self.id}:{position}" if self.id else None

    async def keep(self, engine: "Engine", refusals: dict[str, Any]) -> None:
        """A model that was told that a call did not run must not have it run by a resend."""
        if self.id and self.refusals is None:
            sql = "UPDATE batches SET refusals = %(refusals)s WHERE id = %(id)s AND refusals IS NULL"
            await engine.database.fetch(sql, {"id": self.id, "refusals": dumps(refusals)})


def fingerprint_of(digests: Digests, content: Any, scope: Scope) -> bytes:
    try:
        return digests.of([content, scope.request_id, scope.session_id, scope.user_id])
    except RecursionError:
        raise TooLarge("The tool calls are nested too deeply.") from None


async def _stored_request(engine: "Engine", key: Key, scope: Scope, traceparent: str | None) -> Request:
    if scope.request_id:
        return await engine.requests.for_scope(key, scope)
    return await engine.requests.open(key, scope, engine.traces.begin(traceparent) if traceparent else None)


async def _insert(engine: "Engine", parameters: dict[str, Any]) -> Row:
    sql = """
        INSERT INTO batches (id, caller, idempotency_key, fingerprint, request_id)
        VALUES (%(id)s, %(caller)s, %(key)s, %(fingerprint)s, %(request_id)s)
        ON CONFLICT (caller, idempotency_key) DO UPDATE SET caller = excluded.caller RETURNING *"""
    [row] = await engine.database.fetch(sql, parameters)
    return row

"""Idempotency keys for clients that send none. A ticket stands for an answer that has not been delivered.

While it stands, the same call sent again takes it over, and so joins the first instead of acting twice.
"""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING
from uuid import UUID

from skillyard.calls.edits import editing
from skillyard.errors import Code
from skillyard.sdk.statuses import Status
from skillyard.store import lookups
from skillyard.store.database import Queries
from skillyard.store.records import Error, new_id

if TYPE_CHECKING:
    from skillyard.server.engine import Engine

# Calls from one reply of a model arrive together. One that comes later follows a client's timeout.
TOGETHER_SECONDS = 1.0
# A resend may overtake the news that its client hung up.
OVERTAKING_SECONDS = 0.25

_ITS_CALL = "calls c ON c.caller = t.caller AND c.idempotency_key = t.id"
_STANDS = """
    CASE WHEN c.id IS NULL THEN t.taken_at ELSE coalesce(c.finished_at, now()) END > now() - interval '15 minutes'"""
_TWINS = f"""
    FROM tickets t LEFT JOIN {_ITS_CALL}
    WHERE t.digest = %(digest)s AND {_STANDS} AND c.read_only IS NOT true AND c.status IS DISTINCT FROM 'cancelled'"""
_TAKE_OVER = f"""
    WITH twin AS (
        SELECT t.id, c.id IS NOT NULL AS joined {_TWINS}
          AND (t.holder IS NULL OR t.taken_at < %(arrived)s - make_interval(secs => {TOGETHER_SECONDS}))
        ORDER BY t.holder IS NOT NULL, t.taken_at LIMIT 1 FOR UPDATE OF t)
    UPDATE tickets SET holder = %(holder)s, taken_at = now() FROM twin WHERE tickets.id = twin.id
    RETURNING twin.id, twin.joined"""


@dataclass(frozen=True, slots=True)
class Ticket:
    id: str  # the call's idempotency key
    holder: bytes  # the one exchange that waits for the answer now
    joined: bool = False


class Tickets:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._database = engine.database

    async def take(self, caller: str, digest: bytes, holder: bytes) -> Ticket:
        """`digest` covers the caller, the conversation, the tool and its arguments."""
        asked = {"id": f"ticket:{new_id()}", "caller": caller, "digest": digest, "holder": holder}
        if twin := await self._database.fetch_one(f"SELECT now() AS arrived {_TWINS} LIMIT 1", asked):
            for pause in (0, OVERTAKING_SECONDS):
                await asyncio.sleep(pause)
                if row := await self._database.fetch_one(_TAKE_OVER, asked | twin):
                    return Ticket(row["id"], holder, row["joined"])
        sql = """
            INSERT INTO tickets (id, caller, digest, holder) VALUES (%(id)s, %(caller)s, %(digest)s, %(holder)s)
            RETURNING id"""
        [row] = await self._database.fetch(sql, asked)
        return Ticket(row["id"], holder)

    async def redeem(self, ticket: Ticket, call_id: UUID | None) -> None:
        """The answer is delivered, so the same call is new from now on. It may be about an earlier call."""
        sql = """
            DELETE FROM tickets WHERE id IN (%(id)s, (SELECT idempotency_key FROM calls WHERE id = %(call)s))
              AND EXISTS (SELECT FROM tickets WHERE id = %(id)s AND holder = %(holder)s)"""
        await self._database.fetch(sql, {"id": ticket.id, "holder": ticket.holder, "call": call_id})

    async def leave(self, holder: bytes) -> None:
        """Nobody waits for the answer now. The call goes on."""
        await _release(self._database, holder)

    async def withdraw(self, holder: bytes) -> None:
        """The client no longer wants the answer. Its call is cancelled only where that leaves no doubt."""
        its_key = (
            "(c.caller, c.idempotency_key) IN (SELECT caller, id FROM tickets WHERE holder = %(holder)s)"
        )
        calls = await lookups.where(
            self._database, f"{its_key} AND c.finished_at IS NULL", {"holder": holder}
        )
        if not calls:
            await self.leave(holder)
            return
        async with editing(self._engine, calls[0]) as edit:
            call = edit.call
            harmless = call.read_only or (call.status == Status.QUEUED and call.started_at is None)
            # If a resend has taken the ticket over, the call is now that one's.
            if await _release(edit.transaction, holder) and harmless and not call.has_ended:
                await edit.stop(Error(Code.CANCELLED, f"{call.skill} was cancelled by its client."))

    async def sweep(self) -> None:
        await self._database.fetch(
            f"DELETE FROM tickets WHERE id IN (SELECT t.id FROM tickets t LEFT JOIN {_ITS_CALL} WHERE NOT {_STANDS})"
        )


async def _release(queries: Queries, holder: bytes) -> bool:
    sql = "UPDATE tickets SET holder = NULL WHERE holder = %(holder)s RETURNING id"
    return bool(await queries.fetch(sql, {"holder": holder}))

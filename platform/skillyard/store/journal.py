"""What a skill reads and remembers while it runs, kept so that a replay sees the same."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from uuid import UUID
from weakref import WeakValueDictionary

from skillyard.errors import Conflict
from skillyard.sdk.statuses import Status
from skillyard.store import transitions, values
from skillyard.store.database import Database, Queries, Transaction
from skillyard.store.records import Call

_ENTRY = "FROM steps WHERE call_id = %(id)s AND name = %(name)s AND occurrence = %(occurrence)s"

_turns: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()


async def recall(queries: Queries, call: Call, name: str, occurrence: int) -> tuple[bool, str | None]:
    """Whether it is on record and, unless it is large, its JSON."""
    sql = f"SELECT {values.if_small('value')} AS value {_ENTRY}"
    row = await queries.fetch_one(sql, {"id": call.id, "name": name, "occurrence": occurrence})
    return (True, row["value"]) if row else (False, None)


def pieces(queries: Queries, call: Call, name: str, occurrence: int) -> AsyncIterator[bytes]:
    parameters = {"id": call.id, "name": name, "occurrence": occurrence}
    return values.pieces(queries, call, f"SELECT value {_ENTRY}", parameters, patient=True)


async def record(transaction: Transaction, call: Call, name: str, occurrence: int, value: str) -> None:
    sql = """
        INSERT INTO steps (call_id, name, occurrence, value)
        VALUES (%(id)s, %(name)s, %(occurrence)s, %(value)s) ON CONFLICT DO NOTHING"""
    await transaction.fetch(sql, {"id": call.id, "name": name, "occurrence": occurrence, "value": value})


@asynccontextmanager
async def while_held(database: Database, call: Call) -> AsyncIterator[Transaction]:
    """A transaction that only the call's present attempt can open."""
    # A call's branches queue here. Queueing for its row, each would hold one of the pool's connections.
    async with _turns.setdefault(call.id, asyncio.Lock()), database.transaction() as transaction:
        [now] = await transitions.lock(transaction, [call.id])
        if now.claims != call.claims or now.status != Status.RUNNING:
            raise Conflict("This attempt is over.")
        yield transaction

"""What a skill reads and remembers while it runs, kept so that a replay sees the same."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from skillyard.calls import transitions
from skillyard.calls.records import Call
from skillyard.errors import Conflict
from skillyard.statuses import Status
from skillyard.store.database import Database, Queries, Transaction

_turns: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()


async def recall(queries: Queries, call: Call, name: str, occurrence: int) -> tuple[bool, Any]:
    sql = "SELECT value FROM steps WHERE call_id = %(id)s AND name = %(name)s AND occurrence = %(occurrence)s"
    row = await queries.fetch_one(sql, {"id": call.id, "name": name, "occurrence": occurrence})
    return (True, json.loads(row["value"])) if row else (False, None)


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

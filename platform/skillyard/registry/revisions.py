"""How the registry is changed: one writer at a time, each change a revision that leaves the graph sound."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from skillyard.registry.index import Pin, RegistryIndex
from skillyard.registry.timeline import Release
from skillyard.sdk.jsonvalues import dumps
from skillyard.store.database import Database, Transaction

# Writers queue here first, so that a burst of them holds one pooled connection and starves no call.
_turns: WeakKeyDictionary[Database, asyncio.Lock] = WeakKeyDictionary()


@asynccontextmanager
async def changing(database: Database) -> AsyncIterator[Transaction]:
    """A transaction that sees every earlier change, and commits before any later one begins."""
    async with _turns.setdefault(database, asyncio.Lock()), database.transaction() as transaction:
        # Checking a large graph happens between statements, and can outlast the pool's short limit.
        await transaction.fetch("SET LOCAL idle_in_transaction_session_timeout = '30s'")
        await transaction.fetch("SELECT pg_advisory_xact_lock(hashtext('skillyard.registry'))")
        yield transaction


async def new_revision(transaction: Transaction) -> int:
    (row,) = await transaction.fetch(
        "INSERT INTO revisions (id) SELECT coalesce(max(id), 0) + 1 FROM revisions RETURNING id"
    )
    return int(row["id"])


async def append_releases(transaction: Transaction, revision: int, releases: Mapping[str, Release]) -> None:
    rows = [
        {
            "skill": name,
            "revision": revision,
            "live": release.live and release.live.id,
            "candidate": release.candidate and release.candidate.id,
            "percent": release.percent,
            "rolled_back": sorted(outline.id for outline in release.rolled_back),
        }
        for name, release in releases.items()
    ]
    await transaction.fetch(
        "INSERT INTO releases SELECT * FROM json_populate_recordset(NULL::releases, %(rows)s::json)",
        {"rows": dumps(rows)},
    )


async def graph_problems(transaction: Transaction, revision: int, changed: Collection[str]) -> list[str]:
    """What the uncommitted revision would break. Only the skills that it can affect are read."""
    rows = await transaction.fetch(
        """
        WITH RECURSIVE above (name) AS (
            SELECT unnest(%(changed)s::text[])
            UNION SELECT skill FROM dependencies JOIN above ON dependency = name
        ), below (name) AS (
            SELECT name FROM above
            UNION SELECT dependency FROM dependencies JOIN below ON skill = name
        )
        SELECT name FROM below
        """,
        {"changed": list(changed)},
    )
    index = await RegistryIndex.of(transaction, (row["name"] for row in rows))
    return await asyncio.to_thread(index.problems, changed, Pin(revision))

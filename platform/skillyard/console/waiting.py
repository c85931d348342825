"""The calls that wait for a person: approvals, and unknown outcomes."""

from uuid import UUID

from skillyard.store import lookups
from skillyard.store.database import Database
from skillyard.store.records import Call

MOST_COUNTED = 100

# Each is the condition of a partial index, so that neither reads ended calls.
APPROVALS = "c.status = 'awaiting_approval' AND c.finished_at IS NULL"
# A parent that is unknown only because of its child is settled along with that child.
# One that is undoing its steps cannot be resolved until it pauses again.
UNKNOWN = """c.status = 'outcome_unknown' AND c.undoing IS DISTINCT FROM 'under_way' AND NOT EXISTS (
    SELECT FROM calls child WHERE child.parent_id = c.id AND child.status = 'outcome_unknown' OFFSET 0)"""


async def counts(database: Database) -> dict[str, int]:
    """Each up to MOST_COUNTED."""
    [row] = await database.fetch(f"""
        SELECT (SELECT count(*) FROM (SELECT FROM calls c WHERE {APPROVALS} LIMIT {MOST_COUNTED}) a) AS approvals,
               (SELECT count(*) FROM (SELECT FROM calls c WHERE {UNKNOWN} LIMIT {MOST_COUNTED}) u) AS unknown""")
    return row


async def count(database: Database) -> int:
    return sum((await counts(database)).values())


async def oldest(database: Database, limit: int, after: UUID | None) -> list[Call]:
    first = "SELECT id FROM calls c WHERE {} AND id > %(after)s ORDER BY id LIMIT %(limit)s"
    ids = f"ARRAY({first.format(APPROVALS)}) || ARRAY({first.format(UNKNOWN)})"
    calls = await lookups.where(
        database, f"c.id = ANY({ids})", {"after": after or UUID(int=0), "limit": limit}
    )
    return sorted(calls, key=lambda call: call.id)[:limit]

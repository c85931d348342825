"""The calls that wait for a person: approvals, and unknown outcomes."""

from uuid import UUID

from skillyard.store.database import Queries
from skillyard.store.lookups import find
from skillyard.store.records import COLUMNS, Call

MAX_COUNTED = 100

# Each matches a partial index, so neither scans the history.
_APPROVALS = "FROM calls c WHERE status = 'awaiting_approval' AND finished_at IS NULL"
# A parent that is unknown only because of its child is settled along with that child.
# One that is undoing its steps cannot be resolved until it pauses again.
_UNKNOWN = """
    FROM calls c WHERE status = 'outcome_unknown' AND undoing IS DISTINCT FROM 'under_way' AND NOT EXISTS (
        SELECT FROM calls child WHERE child.parent_id = c.id AND child.status = 'outcome_unknown' OFFSET 0)"""


async def counts(queries: Queries) -> dict[str, int]:
    """How many `approvals` and `unknown` outcomes there are, each up to MAX_COUNTED."""
    [row] = await queries.fetch(f"""
        SELECT (SELECT count(*) FROM (SELECT {_APPROVALS} LIMIT {MAX_COUNTED}) a) AS approvals,
               (SELECT count(*) FROM (SELECT {_UNKNOWN} LIMIT {MAX_COUNTED}) u) AS unknown""")
    return row


async def oldest(queries: Queries, limit: int, after: UUID | None) -> list[Call]:
    page = "AND id > %(after)s ORDER BY id LIMIT %(limit)s"
    sql = f"""
        SELECT {COLUMNS} FROM calls c
        WHERE id = ANY(ARRAY(SELECT id {_APPROVALS} {page}) || ARRAY(SELECT id {_UNKNOWN} {page}))
        ORDER BY id LIMIT %(limit)s"""
    return await find(queries, sql, after=after or UUID(int=0), limit=limit)

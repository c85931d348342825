"""Reading calls."""

from typing import Any
from uuid import UUID

from skillyard.calls.records import COLUMNS, Call
from skillyard.errors import NotFound
from skillyard.keys import Key
from skillyard.store.database import Queries, Row

_NEEDS_APPROVAL = """
    c.status = 'awaiting_approval' OR c.status = 'waiting' AND EXISTS (
        SELECT FROM calls d
        WHERE d.request_id = c.request_id AND d.status = 'awaiting_approval' AND c.id = ANY(d.ancestors)
    ) AS needs_approval"""
_LISTED = f"SELECT {COLUMNS}, c.arguments, {_NEEDS_APPROVAL}"
_WHOLE = f"{_LISTED}, c.result FROM calls c"

FILTERS = ("skill", "status", "user_id", "session_id", "request_id", "caller")


def sees_all(key: Key) -> bool:
    """An approver decides on other callers' calls, and needs to see what led to them."""
    return key.has("approve")


def may_see(key: Key, caller: str) -> bool:
    return key.caller == caller or sees_all(key)


async def get(queries: Queries, call_id: UUID, key: Key | None = None) -> Call:
    row = await queries.fetch_one(f"{_WHOLE} WHERE c.id = %(id)s", {"id": call_id})
    if row is None or (key and not may_see(key, row["caller"])):
        raise NotFound(f"There is no call {call_id}.")
    return Call.from_row(row)


async def by_idempotency_key(queries: Queries, caller: str, key: str) -> Call | None:
    sql = f"{_WHOLE} WHERE c.caller = %(caller)s AND c.idempotency_key = %(key)s"
    row = await queries.fetch_one(sql, {"caller": caller, "key": key})
    return Call.from_row(row) if row else None


async def same_child(queries: Queries, child: Call) -> Call | None:
    sql = f"""
        {_WHOLE} WHERE c.parent_id = %(parent)s AND c.fingerprint = %(fingerprint)s AND c.occurrence = %(nth)s"""
    parameters = {"parent": child.parent_id, "fingerprint": child.fingerprint, "nth": child.occurrence}
    row = await queries.fetch_one(sql, parameters)
    return Call.from_row(row) if row else None


async def of_request(queries: Queries, request_id: UUID) -> list[Call]:
    sql = f"{_WHOLE} WHERE c.request_id = %(id)s ORDER BY c.created_at, c.id"
    return [Call.from_row(row) for row in await queries.fetch(sql, {"id": request_id})]


async def recent(
    queries: Queries, filters: dict[str, Any], limit: int, before: UUID | None = None
) -> list[Call]:
    """Newest first, without results."""
    conditions = [f"c.{name} = %({name})s" for name in FILTERS if filters.get(name) is not None]
    if before:
        conditions.append("c.id < %(before)s")
    sql = f"{_LISTED} FROM calls c WHERE {' AND '.join(conditions) or 'true'} ORDER BY c.id DESC LIMIT %(limit)s"
    return [
        Call.from_row(row) for row in await queries.fetch(sql, {**filters, "limit": limit, "before": before})
    ]


async def where(queries: Queries, condition: str, parameters: dict[str, Any] | None = None) -> list[Call]:
    """The calls that the SQL `condition` picks from `calls c`, without arguments and results."""
    rows = await queries.fetch(f"SELECT {COLUMNS} FROM calls c WHERE {condition}", parameters)
    return [Call.from_row(row) for row in rows]


async def attempts(queries: Queries, call_id: UUID) -> list[Row]:
    sql = """
        SELECT number, worker, started_at, finished_at, error_code, traceback, log
        FROM history.attempts WHERE call_id = %(id)s ORDER BY number"""
    return await queries.fetch(sql, {"id": call_id})

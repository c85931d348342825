"""Reading calls."""

from collections.abc import AsyncIterator
from typing import Any
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.errors import NotFound
from skillyard.store.database import Queries, Row
from skillyard.store.records import COLUMNS, Call
from skillyard.store.values import if_small

_NEEDS_APPROVAL = """
    c.status = 'awaiting_approval' OR c.status = 'waiting' AND EXISTS (
        SELECT FROM calls d
        WHERE d.request_id = c.request_id AND d.status = 'awaiting_approval' AND c.id = ANY(d.ancestors)
    ) AS needs_approval"""
# A large value is left out, and read with `values` by whoever needs it.
_LISTED = f"SELECT {COLUMNS}, {if_small('c.arguments')} AS arguments, {_NEEDS_APPROVAL}"
_BRIEF = f"{_LISTED}, {if_small('c.result')} AS result FROM calls c"
_WITH_ARGUMENTS = (
    f"SELECT {COLUMNS}, c.arguments, {_NEEDS_APPROVAL}, {if_small('c.result')} AS result FROM calls c"
)
_PAGE = 50

FILTERS = ("skill", "status", "user_id", "session_id", "request_id", "caller")


def sees_all(key: Key) -> bool:
    """An approver decides on other callers' calls, and needs to see what led to them."""
    return key.has("approve")


def may_see(key: Key, caller: str) -> bool:
    return key.caller == caller or sees_all(key)


async def get(queries: Queries, call_id: UUID, key: Key | None = None) -> Call:
    """With its arguments, and with its result unless that is large."""
    return await _one(queries, _WITH_ARGUMENTS, call_id, key)


async def brief(queries: Queries, call_id: UUID, key: Key | None = None) -> Call:
    """With its arguments and its result, unless they are large."""
    return await _one(queries, _BRIEF, call_id, key)


async def _one(queries: Queries, select: str, call_id: UUID, key: Key | None) -> Call:
    row = await queries.fetch_one(f"{select} WHERE c.id = %(id)s", {"id": call_id})
    if row is None or (key and not may_see(key, row["caller"])):
        raise NotFound(f"There is no call {call_id}.")
    return Call.from_row(row)


async def by_idempotency_key(queries: Queries, caller: str, key: str) -> Call | None:
    sql = f"{_BRIEF} WHERE c.caller = %(caller)s AND c.idempotency_key = %(key)s"
    row = await queries.fetch_one(sql, {"caller": caller, "key": key})
    return Call.from_row(row) if row else None


async def same_child(queries: Queries, child: Call) -> Call | None:
    sql = f"""
        {_BRIEF} WHERE c.parent_id = %(parent)s AND c.fingerprint = %(fingerprint)s AND c.occurrence = %(nth)s"""
    parameters = {"parent": child.parent_id, "fingerprint": child.fingerprint, "nth": child.occurrence}
    row = await queries.fetch_one(sql, parameters)
    return Call.from_row(row) if row else None


async def of_request(queries: Queries, request_id: UUID) -> AsyncIterator[Call]:
    """Oldest first, as `brief` gives them. They are read a page at a time."""
    sql = "SELECT string_agg(uuid_send(id), '' ORDER BY created_at, id) AS ids FROM calls WHERE request_id = %(id)s"
    [found] = await queries.fetch(sql, {"id": request_id})
    packed, sql = found["ids"] or b"", f"{_BRIEF} WHERE c.id = ANY(%(ids)s) ORDER BY c.created_at, c.id"
    for start in range(0, len(packed), 16 * _PAGE):
        page = packed[start : start + 16 * _PAGE]
        ids = [UUID(bytes=page[at : at + 16]) for at in range(0, len(page), 16)]
        if len(rows := await queries.fetch(sql, {"ids": ids})) < len(ids):
            raise NotFound("The request was pruned while it was being read.")
        for row in rows:
            yield Call.from_row(row)


async def recent(
    queries: Queries, filters: dict[str, Any], limit: int, before: UUID | None = None
) -> AsyncIterator[Call]:
    """Newest first, without results or large arguments. They are read a page at a time."""
    conditions = [f"c.{name} = %({name})s" for name in FILTERS if filters.get(name) is not None]
    for left in range(limit, 0, -_PAGE):
        chosen = " AND ".join([*conditions, "c.id < %(before)s" if before else "true"])
        sql = f"{_LISTED} FROM calls c WHERE {chosen} ORDER BY c.id DESC LIMIT %(limit)s"
        rows = await queries.fetch(sql, {**filters, "limit": min(left, _PAGE), "before": before})
        for row in rows:
            before = row["id"]
            yield Call.from_row(row)
        if len(rows) < _PAGE:
            return


async def where(queries: Queries, condition: str, parameters: dict[str, Any] | None = None) -> list[Call]:
    """The calls that the SQL `condition` picks from `calls c`, without arguments and results."""
    rows = await queries.fetch(f"SELECT {COLUMNS} FROM calls c WHERE {condition}", parameters)
    return [Call.from_row(row) for row in rows]


async def attempts(queries: Queries, call_id: UUID) -> list[Row]:
    sql = """
        SELECT number, worker, started_at, finished_at, error_code, traceback, log
        FROM history.attempts WHERE call_id = %(id)s ORDER BY number"""
    return await queries.fetch(sql, {"id": call_id})

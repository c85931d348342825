"""Budgets over a sliding window of time, for calls whose host names no request to count them in."""

import hashlib
import math
from datetime import timedelta

from skillyard.calls.requests import Request
from skillyard.common.settings import Settings
from skillyard.errors import Code, Rejection
from skillyard.store.database import Database, Queries

# How far back the loop guard looks. A person may well ask the same thing again later.
LOOP_SECONDS = 300


async def spend(database: Database, settings: Settings, request: Request, builtin: str = "") -> None:
    """Counts a call of any skill or, apart from those, a use of one built-in tool."""
    assert request.window
    most, seconds = settings.mcp_window_calls, settings.mcp_window_seconds
    if wait := await _take(database, request, _counter(request, builtin.encode()), most, seconds):
        raise Rejection(
            Code.BUDGET_EXCEEDED,
            f"The budget of {most:,} {f'uses of {builtin}' if builtin else 'calls'} in {_span(seconds)} is spent. "
            f"It starts to refill in {_span(wait)}. Make no more now: answer with what you have, and tell the user.",
            retryable=True,
            max_calls=most,
            retry_after_seconds=wait,
        )


async def may_repeat(database: Database, request: Request, digest: bytes, most: int) -> bool:
    return not await _take(database, request, _counter(request, digest), most, LOOP_SECONDS)


async def drop_old(queries: Queries, settings: Settings) -> None:
    age = timedelta(seconds=max(settings.mcp_window_seconds, LOOP_SECONDS))
    await queries.fetch("DELETE FROM recent_uses WHERE at < now() - %(age)s", {"age": age})


def _counter(request: Request, what: bytes) -> bytes:
    assert request.window
    return hashlib.sha256(request.window + what).digest() if what else request.window


async def _take(database: Database, request: Request, counter: bytes, most: int, seconds: float) -> int:
    """0 if there was room. Otherwise nothing is counted, and this is the number of seconds until there is."""
    sql = """
        WITH blocking AS (
            SELECT at + %(window)s - now() AS wait FROM recent_uses
            WHERE counter = %(counter)s AND at > now() - %(window)s ORDER BY at DESC OFFSET %(most)s - 1 LIMIT 1
        ), taken AS (
            INSERT INTO recent_uses SELECT %(counter)s, now(), %(request_id)s WHERE NOT EXISTS (SELECT FROM blocking)
        )
        SELECT wait FROM blocking"""
    parameters = {
        "counter": counter,
        "most": most,
        "window": timedelta(seconds=seconds),
        "request_id": request.id,
    }
    async with database.transaction() as transaction:
        await transaction.fetch("SELECT pg_advisory_xact_lock(2, hashtext(%(hex)s))", {"hex": counter.hex()})
        row = await transaction.fetch_one(sql, parameters)
    return math.ceil(row["wait"].total_seconds()) if row else 0


def _span(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{math.ceil(seconds / 60)} minutes"

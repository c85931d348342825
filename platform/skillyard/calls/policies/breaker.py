"""A circuit breaker for each version. It has a row only while the version's latest calls have failed."""

import math

from skillyard.calls.records import Call
from skillyard.errors import Code, Rejection
from skillyard.registry.manifest import Breaker
from skillyard.store.database import Transaction


async def pass_through(transaction: Transaction, call: Call) -> None:
    """Raise `circuit_open`, unless the breaker is closed or `call` can be its one probe."""
    sql = """
        SELECT extract(epoch FROM open_until - now())::float AS seconds_left, probe_id
        FROM breakers WHERE version_id = %(version_id)s FOR UPDATE"""
    breaker = await transaction.fetch_one(sql, {"version_id": call.version_id})
    if breaker is None or breaker["seconds_left"] is None or breaker["probe_id"] == call.id:
        return
    if breaker["seconds_left"] <= 0:
        # A probe that ended without a verdict, say by cancellation, leaves its place free.
        sql = """
            UPDATE breakers SET probe_id = %(id)s WHERE version_id = %(version_id)s
            AND NOT EXISTS (SELECT FROM calls WHERE id = probe_id AND finished_at IS NULL) RETURNING 1"""
        if await transaction.fetch_one(sql, {"id": call.id, "version_id": call.version_id}):
            return
    seconds = max(1, math.ceil(breaker["seconds_left"]))
    raise Rejection(
        Code.CIRCUIT_OPEN,
        f"{call.skill} has been failing and is paused. Do without it, or try again in {seconds} s.",
        retryable=True,
        retry_after_seconds=seconds,
    )


async def count_fault(transaction: Transaction, call: Call, policy: Breaker) -> None:
    parameters = {"id": call.id, "version_id": call.version_id, **policy.model_dump()}
    sql = """
        INSERT INTO breakers (version_id, failures) VALUES (%(version_id)s, 1)
        ON CONFLICT (version_id) DO UPDATE SET failures = breakers.failures + 1"""
    await transaction.fetch(sql, parameters)
    sql = """
        UPDATE breakers SET open_until = now() + make_interval(secs => %(cooldown_seconds)s), probe_id = NULL
        WHERE version_id = %(version_id)s AND failures >= %(failures)s
          AND (open_until IS NULL OR probe_id = %(id)s)"""
    await transaction.fetch(sql, parameters)


async def count_success(transaction: Transaction, call: Call) -> None:
    """Only the probe closes an open breaker: a call from before it opened says nothing about now."""
    sql = (
        "DELETE FROM breakers WHERE version_id = %(version_id)s AND (open_until IS NULL OR probe_id = %(id)s)"
    )
    await transaction.fetch(sql, {"id": call.id, "version_id": call.version_id})

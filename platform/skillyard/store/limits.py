"""The counts behind rate limits, concurrency limits and back-pressure."""

from datetime import datetime, timedelta

from sqlalchemy import bindparam, delete, func, select

from skillyard.store.database import Queries, Row, Transaction
from skillyard.store.lookups import c
from skillyard.store.records import Call
from skillyard.store.statements import constant
from skillyard.store.tables import rate_turns
from skillyard.store.transitions import mark_published

# What a call is held back for. A permit is just a running call, so it comes back however that call stops.
PERMIT = "permit"
TURN = "turn"

_OPEN_OF_SKILL = "finished_at IS NULL AND skill = %(skill)s"
_RUNNING = f"SELECT count(*) FROM calls WHERE {_OPEN_OF_SKILL} AND status = 'running'"


async def lock_skill(transaction: Transaction, skill: str) -> None:
    await transaction.fetch("SELECT pg_advisory_xact_lock(1, hashtext(%(skill)s))", {"skill": skill})


async def has_permit(transaction: Transaction, call: Call, permits: int) -> bool:
    """Older calls go first."""
    sql = f"""
        SELECT ({_RUNNING}) + count(*) AS ahead FROM (
            SELECT FROM calls
            WHERE {_OPEN_OF_SKILL} AND status = 'queued' AND held_for = '{PERMIT}' AND id < %(id)s
              AND NOT %(is_nested)s  -- its parent may hold the only slot that an older call could run in
            LIMIT %(permits)s) older"""
    parameters = {"skill": call.skill, "id": call.id, "permits": permits, "is_nested": bool(call.ancestors)}
    [row] = await transaction.fetch(sql, parameters)
    return bool(row["ahead"] < permits)


async def release_held(queries: Queries, skill: str, permits: int) -> list[Call]:
    """The longest-held calls for which there is now a permit, to be published."""
    chosen = f"""
        status = 'queued' AND published_at IS NULL AND id IN (
            SELECT id FROM calls WHERE {_OPEN_OF_SKILL} AND status = 'queued' AND held_for = '{PERMIT}'
            ORDER BY id LIMIT greatest(0, %(permits)s - ({_RUNNING})))"""
    return await mark_published(queries, chosen, skill=skill, permits=permits)


async def versions_held(queries: Queries) -> list[int]:
    held = select(c.version_id).where(
        c.status == constant("queued"), c.finished_at.is_(None), c.held_for == PERMIT
    )
    return [row["version_id"] for row in await queries.fetch(held.distinct())]


async def next_turn(transaction: Transaction, call: Call, most: int, window: timedelta) -> datetime | None:
    """When the call may start, or None for now.

    A newcomer waits behind the turns that are booked. For a call that has booked, only those really taken count.
    """
    parameters = {"skill": call.skill, "window": window, "skip": most - 1, "is_booked": call.held_for == TURN}
    await transaction.fetch(
        "DELETE FROM rate_turns WHERE skill = %(skill)s AND at < now() - %(window)s", parameters
    )
    sql = """
        SELECT at FROM (
            SELECT at + %(window)s AS at FROM rate_turns WHERE skill = %(skill)s AND (taken OR NOT %(is_booked)s)
            ORDER BY rate_turns.at DESC OFFSET %(skip)s LIMIT 1) turn
        WHERE at > clock_timestamp()"""
    row = await transaction.fetch_one(sql, parameters)
    return row["at"] if row else None


async def book_turn(transaction: Transaction, call: Call, turn: datetime | None) -> None:
    """None takes one now."""
    sql = """
        INSERT INTO rate_turns (call_id, claim, skill, at, taken)
        VALUES (%(id)s, %(claim)s, %(skill)s, coalesce(%(turn)s, clock_timestamp()), %(taken)s)
        ON CONFLICT (call_id, claim) DO UPDATE SET at = excluded.at, taken = excluded.taken"""
    names = {"id": call.id, "claim": call.claims + 1, "skill": call.skill}
    await transaction.fetch(sql, {**names, "turn": turn, "taken": turn is None})


async def give_up_turn(transaction: Transaction, call: Call) -> None:
    if call.held_for == TURN:
        await transaction.fetch(
            delete(rate_turns).where(rate_turns.c.call_id == call.id, ~rate_turns.c.taken)
        )


_IS_IN_FRONT = c.held_for.is_(None) & ~c.lane.endswith(".bulk")
_BACKLOG = {
    status: select(func.count().label("total"), func.count().filter(_IS_IN_FRONT).label("front")).where(
        c.status == constant(status), c.finished_at.is_(None), c.caller == bindparam("caller")
    )
    for status in ("queued", "awaiting_approval")
}


async def backlog(queries: Queries, caller: str, status: str) -> Row:
    """The `total` of the caller's calls with that status, and how many of them are in the `front` lanes."""
    return (await queries.fetch(_BACKLOG[status], {"caller": caller}))[0]

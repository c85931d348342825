"""Rate and concurrency limits, for a skill as a whole: all versions, all workers."""

from datetime import datetime, timedelta

from skillyard.errors import Code, Rejection
from skillyard.manifest.model import Manifest, RateLimit
from skillyard.store import transitions
from skillyard.store.database import Queries, Transaction
from skillyard.store.records import Call

PERMIT = "permit"
TURN = "turn"


async def hold_back(transaction: Transaction, call: Call, manifest: Manifest) -> Call | None:
    """None if the call may start within this transaction. Otherwise it is held, and returned so."""
    await transaction.fetch("SELECT pg_advisory_xact_lock(1, hashtext(%(skill)s))", {"skill": call.skill})
    if manifest.max_concurrency and not await _has_permit(transaction, call, manifest.max_concurrency):
        return await transitions.hold(transaction, call, PERMIT, None)
    # A resumed parent has had its turn. Any other call that resumes does all its work again.
    is_rated = manifest.rate_limit and not (call.resuming and manifest.has_children)
    if (
        is_rated
        and manifest.rate_limit
        and (turn := await _take_turn(transaction, call, manifest.rate_limit))
    ):
        return await transitions.hold(transaction, call, TURN, turn)
    return None


async def release_for_free_permits(queries: Queries, skill: str, max_concurrency: int) -> list[Call]:
    """The longest-held calls for which there is now a permit, to be published."""
    chosen = f"""
        published_at IS NULL AND id IN (
            SELECT id FROM calls WHERE {_OPEN_OF_SKILL} AND status = 'queued' AND held_for = '{PERMIT}'
            ORDER BY id LIMIT greatest(0, %(permits)s - ({_RUNNING})))"""
    return await transitions.mark_published(queries, chosen, {"skill": skill, "permits": max_concurrency})


def no_turn_in_time(call: Call) -> Rejection:
    message = f"{call.skill} is at its limit, and this call's turn would not come in time. Try again later."
    return Rejection(Code.RATE_LIMITED, message, retryable=True)


_OPEN_OF_SKILL = "finished_at IS NULL AND skill = %(skill)s"
_RUNNING = f"SELECT count(*) FROM calls WHERE {_OPEN_OF_SKILL} AND status = 'running'"


async def _has_permit(transaction: Transaction, call: Call, permits: int) -> bool:
    """A permit is just a running call, so it comes back however the call stops. Older calls go first."""
    sql = f"""
        SELECT ({_RUNNING}) + count(*) AS ahead FROM (
            SELECT FROM calls
            WHERE {_OPEN_OF_SKILL} AND status = 'queued' AND held_for = '{PERMIT}' AND id < %(id)s
              AND NOT %(is_nested)s  -- its parent may hold the only slot that an older call could run in
            LIMIT %(permits)s) older"""
    parameters = {"skill": call.skill, "id": call.id, "permits": permits, "is_nested": bool(call.ancestors)}
    [row] = await transaction.fetch(sql, parameters)
    return bool(row["ahead"] < permits)


async def _take_turn(transaction: Transaction, call: Call, limit: RateLimit) -> datetime | None:
    """Take a turn, or say when to come back. No window of `per_seconds` ever holds more than `calls` starts.

    A call that must wait books a place behind those already booked. That keeps the order, and tells at once
    whether it can be served in time. Only turns really taken decide whether it starts.
    """
    parameters = {
        "skill": call.skill,
        "id": call.id,
        "claim": call.claims + 1,
        "window": timedelta(seconds=limit.per_seconds),
        "skip": limit.calls - 1,
        "is_booked": call.held_for == TURN,
    }
    await transaction.fetch(
        "DELETE FROM rate_turns WHERE skill = %(skill)s AND at < now() - %(window)s", parameters
    )
    sql = """
        SELECT at FROM (
            SELECT at + %(window)s AS at FROM rate_turns WHERE skill = %(skill)s AND (taken OR NOT %(is_booked)s)
            ORDER BY rate_turns.at DESC OFFSET %(skip)s LIMIT 1) turn
        WHERE at > clock_timestamp()"""
    row = await transaction.fetch_one(sql, parameters)
    turn: datetime | None = row["at"] if row else None
    if turn and turn >= call.last_start:
        raise no_turn_in_time(call)
    sql = """
        INSERT INTO rate_turns (call_id, claim, skill, at, taken)
        VALUES (%(id)s, %(claim)s, %(skill)s, coalesce(%(turn)s, clock_timestamp()), %(taken)s)
        ON CONFLICT (call_id, claim) DO UPDATE SET at = excluded.at, taken = excluded.taken"""
    await transaction.fetch(sql, {**parameters, "turn": turn, "taken": turn is None})
    return turn


async def give_up_turn(transaction: Transaction, call: Call) -> None:
    await transaction.fetch("DELETE FROM rate_turns WHERE call_id = %(id)s AND NOT taken", {"id": call.id})

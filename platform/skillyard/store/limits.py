"""The counts behind rate limits, concurrency limits and back-pressure."""

from collections import Counter
from datetime import datetime, timedelta

from sqlalchemy import delete

from skillyard.manifest.model import ConcurrencyLimit, Per, RateLimit
from skillyard.sdk.statuses import Status
from skillyard.store.database import Queries, Transaction
from skillyard.store.records import Call, User
from skillyard.store.tables import CALLER_HASH, USER_HASH, rate_turns
from skillyard.store.transitions import mark_published

# What a call is held back for. A permit is just a running call, so it comes back however that call stops.
PERMIT = "permit"
TURN = "turn"
# Under a shared rate, users divide this many of the next turns between them.
SHARED_TURNS = 200

# Calls share a limit if they agree in these columns. So all that leave out an id share one.
_SHARED_BY: dict[Per | None, tuple[str, ...]] = {
    None: (),
    "caller": ("caller",),
    "tenant": ("caller", "tenant_id"),
    "user": ("caller", "tenant_id", "user_id"),
}
_WHO = f"ARRAY[{CALLER_HASH}, {USER_HASH}]"
_RUNNING = "FROM calls WHERE finished_at IS NULL AND status = 'running' AND skill = %(skill)s"
# Only `calls_held` has this order. By `id` alone, the planner may walk all the calls that the skill ever had.
_IN_LINE = "ORDER BY parent_id IS NULL, round, id"


def _permit(limit: ConcurrencyLimit) -> str:
    """SQL for the name of the permit that a call needs, which is its `held_for` while it waits for one."""
    columns = ", ".join(_SHARED_BY[limit.per])
    return f"'{PERMIT}:' || hashtextextended(ROW({columns})::text, 0)" if columns else f"'{PERMIT}'::text"


async def lock_permit(transaction: Transaction, call: Call, limit: ConcurrencyLimit) -> str:
    """Gives the name of the permit."""
    sql = f"""
        SELECT permit, pg_advisory_xact_lock(1, hashtext(skill || permit))
        FROM (SELECT skill, {_permit(limit)} AS permit FROM calls WHERE id = %(id)s) call"""
    [row] = await transaction.fetch(sql, {"id": call.id})
    return str(row["permit"])


_SAME_LINE = "skill = %(skill)s AND held_for = %(permit)s AND (parent_id IS NULL) = (me.parent IS NULL)"
_SAME_CALLER = f"{_SAME_LINE} AND {CALLER_HASH} = me.caller_hash"
# Only `calls_held_of_user` serves these forms. With `=` for the user, the planner may walk the calls by `id`.
_YOUNGER = f"({USER_HASH}, id) > (me.user_hash, %(id)s) AND {USER_HASH} <= me.user_hash"
_OLDER = f"({USER_HASH}, id) < (me.user_hash, %(id)s) AND {USER_HASH} >= me.user_hash"
# A call goes just before a younger one of its user's, or a round after that user's last, or after the line's first.
_PLACE = f"""
    SELECT coalesce(
        kept,
        (SELECT round FROM calls WHERE {_SAME_CALLER} AND {_YOUNGER} ORDER BY {USER_HASH}, id LIMIT 1),
        (SELECT round + 1 FROM calls WHERE {_SAME_CALLER} AND {_OLDER} ORDER BY {USER_HASH} DESC, id DESC LIMIT 1),
        (SELECT round + 1 FROM calls WHERE {_SAME_LINE} ORDER BY round LIMIT 1), 0) AS round
    FROM (
        SELECT parent_id AS parent, {CALLER_HASH} AS caller_hash, {USER_HASH} AS user_hash,
            CASE WHEN held_for = %(permit)s THEN round END AS kept
        FROM calls WHERE id = %(id)s) me"""


async def take_permit(transaction: Transaction, call: Call, limit: ConcurrencyLimit, permit: str) -> bool:
    """False if the call must wait, in which case it is given its round in the line. Nested calls go first."""
    sql = f"""
        WITH place AS MATERIALIZED ({_PLACE}), ahead AS (
            SELECT (SELECT count(*) {_RUNNING} AND {_permit(limit)} = %(permit)s) + count(*) AS calls FROM (
                SELECT FROM calls WHERE skill = %(skill)s AND held_for = %(permit)s
                  AND (parent_id IS NULL, round, id) < (true, (TABLE place), %(id)s)
                  AND NOT %(is_nested)s  -- its parent may hold the only slot that an earlier call could run in
                {_IN_LINE} LIMIT %(most)s) earlier)
        UPDATE calls SET round = (TABLE place) WHERE id = %(id)s AND (TABLE ahead) >= %(most)s RETURNING 1"""
    parameters = {"skill": call.skill, "permit": permit, "id": call.id, "most": limit.calls}
    return not await transaction.fetch(sql, {**parameters, "is_nested": bool(call.ancestors)})


async def release_held(
    queries: Queries, skill: str, limit: ConcurrencyLimit, after: Call | None
) -> list[Call]:
    """The next held calls for which there is now a permit: that which `after` has given back, or else any."""
    permit = _permit(limit)
    wanted = "id = %(after)s" if after else f"skill = %(skill)s AND held_for = {permit}"
    chosen = f"""
        (published_at IS NULL AND status = 'queued') IS NOT FALSE AND id = ANY(ARRAY(
            SELECT oldest.id FROM (SELECT DISTINCT {permit} AS permit FROM calls WHERE {wanted}) wanted
            LEFT JOIN (SELECT {permit} AS permit, count(*) AS taken {_RUNNING} GROUP BY 1) running USING (permit),
            LATERAL (
                SELECT id FROM calls WHERE skill = %(skill)s AND held_for = permit
                {_IN_LINE} LIMIT greatest(0, %(most)s - coalesce(taken, 0))) oldest))"""
    return await mark_published(queries, chosen, skill=skill, most=limit.calls, after=after and after.id)


async def versions_held(queries: Queries) -> list[int]:
    rows = await queries.fetch(f"SELECT DISTINCT version_id FROM calls WHERE held_for <> '{TURN}'")
    return [row["version_id"] for row in rows]


_SAME_RATE = (
    "skill = %(skill)s AND caller = %(caller)s AND tenant_id = %(tenant_id)s AND user_id = %(user_id)s"
)


def _rate_of(call: Call, limit: RateLimit) -> dict[str, str]:
    shared = {
        name: value if name in _SHARED_BY[limit.per] else "" for name, value in call.user.columns.items()
    }
    return {"skill": call.skill, **shared}


async def next_turn(transaction: Transaction, call: Call, limit: RateLimit) -> datetime | None:
    """When the call may start, or None for now. Its limit stays locked until the transaction ends.

    A newcomer waits behind the turns that are booked. A call that has booked waits for its own booking,
    which `swap_turn` may have moved, and for the turns that were really taken.
    """
    rate = _rate_of(call, limit)
    await transaction.fetch(
        "SELECT pg_advisory_xact_lock(3, hashtext(%(rate)s))", {"rate": " ".join(rate.values())}
    )
    parameters = {**rate, "window": timedelta(seconds=limit.per_seconds), "skip": limit.calls - 1}
    await transaction.fetch(
        f"DELETE FROM rate_turns WHERE {_SAME_RATE} AND at < now() - %(window)s", parameters
    )
    # The bound on `at` keeps the scan from reading every later booking.
    counted = "taken AND at <= statement_timestamp()" if call.held_for == TURN else "true"
    sql = f"""
        SELECT greatest(
            (SELECT at + %(window)s FROM rate_turns WHERE {_SAME_RATE} AND {counted}
             ORDER BY at DESC OFFSET %(skip)s LIMIT 1),
            (SELECT max(at) FROM rate_turns WHERE call_id = %(id)s AND NOT taken)) AS at, clock_timestamp() AS now"""
    [row] = await transaction.fetch(sql, parameters | {"id": call.id})
    return row["at"] if row["at"] and row["at"] > row["now"] else None


async def swap_turn(transaction: Transaction, call: Call, limit: RateLimit, last: datetime) -> datetime:
    """An earlier turn than `last`, if another user has more than their share of the next. That user gets `last`."""
    sql = f"""
        WITH booked AS MATERIALIZED (
            SELECT call_id, claim, at, who, count(*) OVER (PARTITION BY who) AS turns,
                row_number() OVER (PARTITION BY who ORDER BY at) AS number
            FROM (
                SELECT call_id, claim, at FROM rate_turns WHERE {_SAME_RATE} AND at > statement_timestamp()
                ORDER BY at LIMIT {SHARED_TURNS}) next,
            LATERAL (SELECT {_WHO} AS who FROM calls WHERE id = call_id LIMIT 1) booker
        ), given_up AS (
            SELECT call_id, claim, at FROM booked
            WHERE number > 1 + (SELECT count(*) FROM booked WHERE who = (SELECT {_WHO} FROM calls WHERE id = %(id)s))
              AND at < %(before)s
            ORDER BY turns DESC, at LIMIT 1)
        UPDATE rate_turns t SET at = %(last)s FROM given_up
        WHERE (t.call_id, t.claim) = (given_up.call_id, given_up.claim) RETURNING given_up.at"""
    swap = {"id": call.id, "last": last, "before": min(last, call.last_start)}
    row = await transaction.fetch_one(sql, _rate_of(call, limit) | swap)
    return row["at"] if row else last


async def book_turn(transaction: Transaction, call: Call, limit: RateLimit, turn: datetime | None) -> None:
    """None takes one now."""
    sql = """
        INSERT INTO rate_turns (call_id, claim, skill, caller, tenant_id, user_id, at, taken)
        VALUES (%(id)s, %(claim)s, %(skill)s, %(caller)s, %(tenant_id)s, %(user_id)s,
                coalesce(%(turn)s, clock_timestamp()), %(taken)s)
        ON CONFLICT (call_id, claim) DO UPDATE SET at = excluded.at, taken = excluded.taken"""
    names = {"id": call.id, "claim": call.claims + 1, **_rate_of(call, limit)}
    await transaction.fetch(sql, {**names, "turn": turn, "taken": turn is None})


async def give_up_turn(transaction: Transaction, call: Call) -> None:
    if call.held_for == TURN:
        await transaction.fetch(
            delete(rate_turns).where(rate_turns.c.call_id == call.id, ~rate_turns.c.taken)
        )


async def backlog(queries: Queries, caller: str, status: Status) -> Counter[User]:
    """How many calls with that status each of the caller's users has."""
    sql = f"""
        SELECT json_agg(json_build_array(tenant_id, user_id, calls)) AS by_user FROM (
            SELECT tenant_id, user_id, count(*) AS calls FROM calls
            WHERE status = '{status}' AND finished_at IS NULL
              AND (caller = %(caller)s) IS TRUE  -- keeps the planner off the index of the caller's whole history
            GROUP BY 1, 2) users"""
    [row] = await queries.fetch(sql, {"caller": caller})
    return Counter({User(caller, tenant, user): calls for tenant, user, calls in row["by_user"] or ()})

"""What the reconciler looks for: calls to which something should have happened by now."""

from skillyard.store import leases
from skillyard.store.database import Queries, Row
from skillyard.store.lookups import find
from skillyard.store.records import COLUMNS, Call
from skillyard.store.shares import CONTENDED_SECONDS
from skillyard.store.transitions import mark_published

BATCH = 500


async def kinds_of_work(queries: Queries) -> set[str]:
    """Which there are: `active` calls, `due` calls, `waits` that are over, and parents that are `undoing`."""
    # Each order is an index's. For EXISTS, Postgres reads the whole table if it expects a match to come early.
    [row] = await queries.fetch("""
        SELECT (SELECT true FROM calls WHERE status IN ('queued', 'running') ORDER BY status LIMIT 1) AS active,
            (SELECT true FROM calls WHERE run_at <= now() ORDER BY run_at LIMIT 1) AS due,
            (SELECT true FROM waits WHERE due_at <= now() ORDER BY due_at LIMIT 1) AS waits,
            (SELECT true FROM calls WHERE undoing = 'under_way' ORDER BY id LIMIT 1) AS undoing""")
    return {kind for kind, is_there in row.items() if is_there}


async def queue_due(queries: Queries) -> list[Call]:
    """Retries whose pause is over, and calls whose turn has come."""
    return await mark_published(
        queries, f"run_at <= now() AND status = 'queued' ORDER BY run_at LIMIT {BATCH}"
    )


async def undoing(queries: Queries) -> list[Call]:
    """Parents whose steps are being undone, and that wait for no child."""
    has_open_child = "EXISTS (SELECT FROM calls WHERE parent_id = c.id AND finished_at IS NULL)"
    return await find(
        queries,
        f"SELECT {COLUMNS} FROM calls c WHERE undoing = 'under_way' AND NOT {has_open_child} LIMIT {BATCH}",
    )


async def without_lease(queries: Queries, lease: float) -> list[Call]:
    """None until Postgres has been up for one lease, since no worker could renew while it was down."""
    sql = f"""
        SELECT {COLUMNS} FROM calls c
        WHERE {leases.EXPIRED}
          AND pg_postmaster_start_time() < now() - make_interval(secs => %(lease)s) LIMIT {BATCH}"""
    return await find(queries, sql, lease=lease)


async def never_to_run(queries: Queries) -> list[Call]:
    """Calls whose approval has expired, whose time is up, or whose skill is disabled."""
    sql = f"""
        SELECT {COLUMNS} FROM calls c WHERE id IN (
            SELECT id FROM calls WHERE run_at <= now() AND status = 'awaiting_approval'
            UNION ALL SELECT id FROM calls
            WHERE status = 'queued' AND finished_at IS NULL AND least(start_by, deadline) <= now()
            UNION ALL SELECT its.id FROM skills s, LATERAL (
                SELECT id FROM calls
                WHERE status IN ('queued', 'awaiting_approval', 'waiting') AND finished_at IS NULL
                  AND held_outcome IS NULL AND skill = s.name
                ORDER BY status LIMIT {BATCH}) its  -- The order keeps the planner from reading every sleeping call.
            WHERE s.disabled
            LIMIT {BATCH})"""
    return await find(queries, sql)


async def slow_queues(queries: Queries, seconds: float) -> list[Row]:
    """Each `queue` with a call that was published over `seconds` ago, and how many are `waiting` for a slot.

    This reads all of the index `calls_waiting`, which lets Postgres drop its dead entries between vacuums.
    """
    sql = """
        SELECT lane AS queue, count(*) FILTER (WHERE NOT picked) AS waiting FROM calls
        WHERE published_at IS NOT NULL GROUP BY lane
        HAVING min(published_at) < now() - make_interval(secs => %(seconds)s)"""
    return await queries.fetch(sql, {"seconds": seconds})


async def republish(queries: Queries, queue: str, seconds: float, missing: int) -> list[Call]:
    """Of the calls published over `seconds` ago: `missing` that wait, and those that were picked and not claimed.

    They are marked as having waited, or the first of them would take free slots out of turn.
    """
    is_slow = "lane = %(queue)s AND published_at < now() - make_interval(secs => %(seconds)s)"
    chosen = f"""
        ({is_slow}) IS TRUE AND id = ANY(ARRAY(
            (SELECT id FROM calls WHERE {is_slow} AND NOT picked ORDER BY published_at LIMIT %(missing)s)
            UNION ALL (SELECT id FROM calls WHERE {is_slow} AND picked ORDER BY published_at LIMIT {BATCH})))"""
    missing, waited = min(max(missing, 0), BATCH), 2 * CONTENDED_SECONDS
    return await mark_published(queries, chosen, waited=waited, queue=queue, seconds=seconds, missing=missing)

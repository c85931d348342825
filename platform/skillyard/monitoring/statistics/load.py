"""What is going on now: queues and their workers, open breakers, and calls that need a person."""

from dataclasses import dataclass

from skillyard.store.database import Queries, Row


@dataclass(frozen=True, slots=True)
class Queue:
    """A worker that serves several queues counts in each."""

    name: str
    workers: int
    slots: int
    busy: int
    backlog: int  # queued calls that wait only for a worker
    held: int  # queued calls that wait for a retry's time, a rate limit or a concurrency limit
    oldest_seconds: float  # of the backlog


async def queues(queries: Queries, needed: set[str]) -> list[Queue]:
    """Those that are `needed`, and any other that has a worker or a queued call."""
    sql = """
        WITH served AS (
            SELECT name, count(*) AS workers, sum(slots) AS slots, sum(busy) AS busy
            FROM (SELECT unnest(queues) AS name, slots, busy FROM workers WHERE alive_until > now()) each
            GROUP BY name
        ), waiting AS (
            SELECT split_part(lane, '.', 1) AS name, count(*) FILTER (WHERE is_due) AS backlog,
                count(*) FILTER (WHERE NOT is_due) AS held,
                min(CASE WHEN claims = 0 AND NOT asked THEN created_at ELSE published_at END)
                    FILTER (WHERE is_due) AS oldest
            FROM calls c, LATERAL (
                SELECT published_at IS NOT NULL AND held_for IS NULL AS is_due,
                    EXISTS (SELECT FROM approvals WHERE call_id = c.id OFFSET 0) AS asked) facts
            WHERE status = 'queued' AND finished_at IS NULL GROUP BY 1
        )
        SELECT name, coalesce(workers, 0) AS workers, coalesce(slots, 0) AS slots, coalesce(busy, 0) AS busy,
            coalesce(backlog, 0) AS backlog, coalesce(held, 0) AS held,
            greatest(date_part('epoch', now() - oldest), 0) AS oldest_seconds
        FROM unnest(%(needed)s::text[]) name FULL JOIN served USING (name) FULL JOIN waiting USING (name)
        ORDER BY name"""
    return [Queue(**row) for row in await queries.fetch(sql, {"needed": list(needed)})]


async def workers(queries: Queries) -> list[Row]:
    return await queries.fetch("""
        SELECT name, queues, slots, busy, unenforced, paused_for, memory_used, memory_budget
        FROM workers WHERE alive_until > now() ORDER BY name""")


async def open_breakers(queries: Queries) -> list[Row]:
    """Each version that is paused `for_everyone`, for the `callers` that name no user, or for some `users`.

    A breaker stays open past `open_until`, until a probe succeeds. A user's is left out by then, since they
    may never call again.
    """
    return await queries.fetch("""
        SELECT v.skill, v.version, bool_or(caller = '') AS for_everyone, count(*) FILTER (WHERE user_id <> '') AS users,
            coalesce(array_agg(caller ORDER BY caller) FILTER (WHERE caller <> '' AND user_id = ''), '{}') AS callers
        FROM breakers b JOIN skill_versions v ON v.id = b.version_id
        WHERE open_until > now() OR open_until IS NOT NULL AND user_id = ''
        GROUP BY v.skill, v.version ORDER BY for_everyone DESC, v.skill, v.version""")


async def unsettled(queries: Queries) -> list[Row]:
    """How many `calls` of each `skill` have each `status` that is open or unknown."""
    return await queries.fetch("""
        SELECT status, skill, count(*) AS calls FROM calls WHERE finished_at IS NULL GROUP BY status, skill
        UNION ALL
        SELECT status, skill, count(*) FROM calls WHERE status = 'outcome_unknown' GROUP BY status, skill""")

"""Rolls the `endings` of calls up into tallies, usage and counters. Several orchestrators may try at once."""

from datetime import timedelta

from sqlalchemy import func, select

from skillyard.store.database import Queries, Row
from skillyard.store.summaries import MINUTES_KEPT, Grain
from skillyard.store.tables import endings

BATCH = 5000

# Counters keep a call under its first outcome, so that settling it later takes nothing away.
# A call that needed approval counts as queued only from the decision.
_COUNTED = """
    SELECT name, subject, label, count(*) AS count, coalesce(sum(ms), 0) AS total_ms, sum(cost) AS cost
    FROM (
        SELECT e.*, counted_as(e.skill, e.version, s.name) AS known,
            (date_part('epoch', finished_at - started_at) - waited_seconds) * 1000 AS ran_ms,
            date_part('epoch', started_at - greatest(
                (SELECT decided_at FROM approvals WHERE call_id = e.call_id), created_at)) * 1000 AS queued_ms
        FROM {endings} e LEFT JOIN skills s ON s.name = e.skill WHERE weight > 0
    ) e, LATERAL (
        SELECT 'calls', known, status || ' ' || coalesce(history.failure_class(error_code), ''), NULL::float8
        WHERE is_first
        UNION ALL SELECT 'settled', known, status, NULL WHERE NOT is_first
        UNION ALL SELECT 'duration', known, ((bucket(ran_ms) + 15) / 16)::text, ran_ms
        WHERE is_first AND started_at IS NOT NULL
        UNION ALL SELECT 'queue_wait', split_part(coalesce(lane, ''), '.', 1),
            ((bucket(queued_ms) + 15) / 16)::text, queued_ms
        WHERE is_first AND started_at IS NOT NULL
    ) counted (name, subject, label, ms)
    GROUP BY name, subject, label"""

# One statement, so that a reader counts each ending exactly once and a frozen process holds no lock.
_ROLL_UP = f"""
    WITH taken AS (
        DELETE FROM endings WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM endings WHERE (SELECT pg_try_advisory_xact_lock(hashtext('skillyard.roll_up')))
            LIMIT {BATCH}))
        RETURNING ctid AS ending, *
    ), tallied AS (
        INSERT INTO tallies AS t
        SELECT grain, at, skill, version, status, error_code, bucket, sum(calls), sum(total_ms)
        FROM fresh_tallies
        WHERE ending = ANY(ARRAY(SELECT ending FROM taken)) AND (grain <> 'minute' OR at >= now() - %(kept)s)
        GROUP BY grain, at, skill, version, status, error_code, bucket
        ON CONFLICT (grain, at, skill, version, status, error_code, bucket)
        DO UPDATE SET calls = t.calls + excluded.calls, total_ms = t.total_ms + excluded.total_ms
    ), used AS (
        INSERT INTO usage AS u
        SELECT day, caller, tenant_id, user_id, skill, sum(calls), sum(refused), sum(cost) FROM fresh_usage
        WHERE ending = ANY(ARRAY(SELECT ending FROM taken)) GROUP BY day, caller, tenant_id, user_id, skill
        ON CONFLICT (day, caller, tenant_id, user_id, skill) DO UPDATE SET
            calls = u.calls + excluded.calls, refused = u.refused + excluded.refused, cost = u.cost + excluded.cost
    ), counted AS (
        INSERT INTO counters AS c {_COUNTED.format(endings="taken")}
        ON CONFLICT (name, subject, label)
        DO UPDATE SET count = c.count + excluded.count, total_ms = c.total_ms + excluded.total_ms,
            cost = c.cost + excluded.cost
    )
    SELECT count(*) AS endings FROM taken"""


async def roll_up(queries: Queries) -> None:
    """Returns when there is nothing left, or when another process is rolling up."""
    while await queries.fetch_one("SELECT 1 FROM endings LIMIT 1"):
        [row] = await queries.fetch(_ROLL_UP, {"kept": MINUTES_KEPT})
        if row["endings"] < BATCH:
            return


async def counters(queries: Queries) -> list[Row]:
    """The counters, including the calls that are not rolled up yet."""
    return await queries.fetch(f"""
        SELECT name, subject, label, sum(count)::bigint AS count, sum(total_ms) AS total_ms, sum(cost) AS cost
        FROM (TABLE counters UNION ALL {_COUNTED.format(endings="endings")}) each GROUP BY name, subject, label""")


async def count_overdue(queries: Queries) -> int:
    """How many calls ended over a minute ago and are not rolled up."""
    is_overdue = endings.c.is_first & (endings.c.finished_at < func.now() - timedelta(minutes=1))
    [row] = await queries.fetch(select(func.count().label("calls")).where(is_overdue))
    return int(row["calls"])


async def drop_old_minutes(queries: Queries) -> None:
    await drop_tallies(queries, ["minute"], MINUTES_KEPT)


async def drop_tallies(queries: Queries, grains: list[Grain], age: timedelta) -> None:
    """The cutoff is rounded down to the last of `grains`, which is to be the coarsest."""
    sql = f"""
        DELETE FROM tallies WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM tallies WHERE grain = ANY(%(grains)s) AND at < date_trunc(%(unit)s, now() - %(age)s)
            LIMIT {BATCH} FOR UPDATE SKIP LOCKED))
        RETURNING 1"""
    while len(await queries.fetch(sql, {"grains": grains, "unit": grains[-1], "age": age})) == BATCH:
        pass

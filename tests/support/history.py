"""A past for tests that cannot wait for one."""

import asyncio

from skillyard.store import rollup
from skillyard.store.database import Database

_STAMPS = {
    "sessions": ["created_at"],
    "requests": ["created_at"],
    "routes": ["created_at"],
    "calls": ["created_at", "started_at", "finished_at", "stops_by"],
    "rate_turns": ["at"],
    "alerts": ["since", "fired_at", "recovered_at"],
}


def age_everything(cluster, interval):
    shifts = (
        f"UPDATE {table} SET " + ", ".join(f"{name} = {name} - interval '{interval}'" for name in names)
        for table, names in _STAMPS.items()
    )
    cluster.sql("; ".join(shifts))


def add_calls(cluster, skill, count, *, ms="10", error_code=None, version="1.0.0", ago="0"):
    """Calls that ended `ago`, each in a request of its own. `ms` is SQL, in which `n` counts from 1."""
    sql = f"""
        WITH made AS (
            SELECT gen_random_uuid() AS id, now() - %(ago)s::interval AS ended,
                now() - %(ago)s::interval - ({ms}) * interval '1 ms' AS began
            FROM generate_series(1, %(count)s) n
        ), opened AS (
            INSERT INTO requests (id, caller, revision, max_calls, max_depth, deadline_seconds, created_at)
            SELECT id, 'admin', 1, 25, 3, 3600, began FROM made
        )
        INSERT INTO calls (id, request_id, ancestors, caller, key_id, skill, version, read_only, traceparent,
            arguments_digest, fingerprint, occurrence, lane, status, result, error_code, error, attempts,
            created_at, started_at, finished_at)
        SELECT id, id, '{{}}', 'admin', id, %(skill)s, %(version)s, true, '', '', '', 1, 'default',
            %(status)s, %(result)s, %(code)s, %(error)s, 1, began, began, ended FROM made"""
    error = f'{{"code": "{error_code}", "message": "", "retryable": false, "details": {{}}}}'
    outcome = ("failed", None, error) if error_code else ("succeeded", "1", None)
    about = {"skill": skill, "count": count, "version": version, "ago": ago, "code": error_code}
    cluster.sql(sql, about | dict(zip(("status", "result", "error"), outcome, strict=True)))


def counted(cluster, skill):
    """How many of a skill's calls are in the statistics, in the usage and in the metrics' counters."""
    sql = "SELECT coalesce(sum(calls), 0) AS n FROM history.{} WHERE skill = %s"
    stats, usage = (cluster.sql(sql.format(view), [skill])[0]["n"] for view in ("skill_stats", "usage"))
    counters = in_database(cluster, rollup.counters)
    metric = sum(one["count"] for one in counters if (one["name"], one["subject"]) == ("calls", skill))
    return stats, usage, metric


def in_database(cluster, work):
    async def run():
        async with Database(cluster.database_url) as database:
            return await work(database)

    return asyncio.run(run())

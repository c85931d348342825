"""How the platform is doing, and what needs attention."""

from datetime import timedelta
from typing import Any

from fastapi import APIRouter, Response

from skillyard.console import call_search, traffic, waiting
from skillyard.console.call_search import TROUBLE, Filters
from skillyard.console.rendering import reads_calls, reads_statistics
from skillyard.console.traffic import WINDOWS, Period
from skillyard.console.visits import Visit, Visiting
from skillyard.monitoring.statistics import load
from skillyard.monitoring.statistics.summaries import Summary, summarize
from skillyard.store import lookups
from skillyard.store.database import Database, Row

LISTED = 6
SAMPLE = 3000

router = APIRouter()


@router.get("/")
async def show_overview(visit: Visiting, period: Period = "hour") -> Response:
    database, key = visit.engine.database, visit.key
    values: dict[str, Any] = {"period": period, "troubled": [], "in_wait": None}
    if reads_calls(key):
        values["troubled"] = await _troubled(visit, max(WINDOWS[period], WINDOWS["day"]))
    if key.has("approve"):
        values["in_wait"] = await waiting.counts(database)
    if reads_statistics(key):
        values |= await _platform(database, period)
    else:
        values["recent"] = (await call_search.search(database, key, Filters(), 10)).calls
    return await visit.page("overview.html", **values)


async def _platform(database: Database, period: Period) -> dict[str, Any]:
    missed = "SELECT skill, owner, since FROM alerts WHERE kind = 'sla' AND recovered_at IS NULL ORDER BY since LIMIT 6"
    return {
        "traffic": await traffic.of(database, period),
        "busiest": await _busiest(database, min(WINDOWS[period], WINDOWS["day"])),
        "queues": await load.queues(database, set()),
        "workers": await load.workers(database),
        "breakers": (await load.open_breakers(database))[:LISTED],
        "missed": await database.fetch(missed),
    }


async def _busiest(database: Database, window: timedelta) -> list[Summary]:
    """The latest calls choose the skills, because adding up every skill's figures takes too long."""
    sql = f"""
        SELECT skill FROM (SELECT skill, version FROM calls ORDER BY id DESC LIMIT {SAMPLE}) latest
        WHERE version IS NOT NULL GROUP BY skill ORDER BY count(*) DESC, skill LIMIT {LISTED}"""
    names = [row["skill"] for row in await database.fetch(sql)]
    return sorted(await summarize(database, window, ["skill"], skills=names), key=lambda each: -each.calls)


async def _troubled(visit: Visit, window: timedelta) -> list[Row]:
    """The skills with the most failed or retried calls, among the latest that an index gives."""
    latest = TROUBLE if lookups.sees_all(visit.key) else "caller = %(caller)s"
    sql = f"""
        SELECT skill, count(*) FILTER (WHERE has_failed) AS failed, count(*) FILTER (WHERE NOT has_failed) AS retried,
            mode() WITHIN GROUP (ORDER BY error_code) FILTER (WHERE has_failed) AS error_code,
            max(created_at) AS latest, max(sampled) = {SAMPLE} AS is_partial
        FROM (
            SELECT *, status IN ('failed', 'outcome_unknown') AS has_failed, count(*) OVER () AS sampled
            FROM (
                SELECT skill, status, attempts, error_code, created_at FROM calls
                WHERE {latest} ORDER BY id DESC LIMIT {SAMPLE}) latest
            WHERE created_at > now() - %(window)s) recent
        WHERE {TROUBLE} GROUP BY skill ORDER BY count(*) DESC, skill LIMIT {LISTED}"""
    return await visit.engine.database.fetch(sql, {"window": window, "caller": visit.key.caller})

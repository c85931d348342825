"""How the platform is doing, and what needs attention."""

from typing import Any

from fastapi import APIRouter, Response

from skillyard.console import charts
from skillyard.console.charts import WINDOWS, Period
from skillyard.console.context import SignedIn
from skillyard.console.rendering import reads_calls, reads_statistics
from skillyard.store import alerts, call_search, inbox, load
from skillyard.store.summaries import summarize

LISTED = 6

router = APIRouter()


@router.get("/")
async def show_overview(page: SignedIn, period: Period = "hour") -> Response:
    database, key = page.database, page.key
    values: dict[str, Any] = {"period": period, "troubled": [], "in_wait": None}
    if reads_calls(key):
        window = max(WINDOWS[period], WINDOWS["day"])
        values["troubled"] = await call_search.troubled_skills(database, window, page.visible_caller, LISTED)
    if key.has("approve"):
        values["in_wait"] = await inbox.counts(database)
    if reads_statistics(key):
        names = await call_search.busiest_skills(database, LISTED)
        busiest = await summarize(database, min(WINDOWS[period], WINDOWS["day"]), ["skill"], skills=names)
        values |= {
            "traffic": await charts.traffic(database, period),
            "busiest": sorted(busiest, key=lambda each: -each.calls),
            "queues": await load.queues(database),
            "workers": await load.workers(database),
            "breakers": (await load.open_breakers(database))[:LISTED],
            "missed": await alerts.missed_slas(database, LISTED),
        }
    else:
        values["recent"] = (await call_search.search(database, 10, caller=page.visible_caller)).calls
    return await page.render("overview.html", **values)

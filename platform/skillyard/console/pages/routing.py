"""Where searches for skills went wrong, and so which descriptions need work."""

from fastapi import APIRouter, Response

from skillyard.console.charts import WINDOWS, Period
from skillyard.console.context import SignedIn
from skillyard.search import routes

MAX_SEARCHES = 1000

router = APIRouter(prefix="/console")


@router.get("/routing")
async def show_misses(page: SignedIn, period: Period = "day") -> Response:
    caller, days = routes.visible_to(page.key), WINDOWS[period].total_seconds() / 86_400
    report = await routes.routing_report(page.database, caller=caller, days=days, most=MAX_SEARCHES)
    return await page.render(
        "routing.html",
        period=period,
        report=report,
        is_sample=report["routes"] == MAX_SEARCHES,
        known=page.catalog.index.timelines,
    )

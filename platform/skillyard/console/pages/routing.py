"""Where searches for skills went wrong, and so which descriptions need work."""

from fastapi import APIRouter, Response

from skillyard.console.traffic import WINDOWS, Period
from skillyard.console.visits import Visiting
from skillyard.search import routes
from skillyard.search.routes import routing_report

MOST_SEARCHES = 1000

router = APIRouter(prefix="/console")


@router.get("/routing")
async def show_misses(visit: Visiting, period: Period = "day") -> Response:
    days = WINDOWS[period].total_seconds() / 86_400
    report = await routing_report(
        visit.engine.database, caller=routes.visible_to(visit.key), days=days, most=MOST_SEARCHES
    )
    return await visit.page(
        "routing.html",
        period=period,
        report=report,
        is_sample=report["routes"] == MOST_SEARCHES,
        known=visit.engine.catalog.index.timelines,
    )

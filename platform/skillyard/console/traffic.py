"""The figures and charts of a period, for the whole platform or for one skill."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from skillyard.console.charts import Charts, charts
from skillyard.store.database import Database
from skillyard.store.summaries import Summary, summarize

Period = Literal["hour", "day", "month"]
WINDOWS: dict[Period, timedelta] = {
    "hour": timedelta(hours=1),
    "day": timedelta(days=1),
    "month": timedelta(days=30),
}


@dataclass(frozen=True, slots=True)
class Traffic:
    total: Summary
    charts: Charts


async def of(database: Database, period: Period, skill: str | None = None) -> Traffic:
    window, skills = WINDOWS[period], [skill] if skill else None
    total = await summarize(database, window, skills=skills)
    series = await summarize(database, window, ["at"], skills=skills)
    return Traffic(next(iter(total), Summary()), charts(series, window))

"""A period's traffic, and its charts. Widths are in percent and heights in pixels, so text never stretches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Literal

from skillyard.console import formats
from skillyard.store.database import Queries
from skillyard.store.summaries import Summary, grain_for, summarize

Period = Literal["hour", "day", "month"]
WINDOWS: dict[Period, timedelta] = {
    "hour": timedelta(hours=1),
    "day": timedelta(days=1),
    "month": timedelta(days=30),
}
HEIGHT = 150
_STEPS = {"minute": timedelta(minutes=1), "hour": timedelta(hours=1), "day": timedelta(days=1)}
_STEPS_A_LABEL = {"minute": 15, "hour": 6, "day": 7}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Interval:
    """One minute, hour or day."""

    label: str
    is_round: bool  # only a round time is labelled on the axis
    left: float
    width: float
    summary: Summary

    @property
    def middle(self) -> float:
        return round(self.left + self.width / 2, 2)


@dataclass(frozen=True, slots=True)
class Axis:
    top: float
    labels: list[str]  # from the top down

    def height(self, value: float) -> float:
        """At least 1.5 pixels, so that one failure among a million calls still shows."""
        return round(max(value / self.top * HEIGHT, 1.5), 1) if value else 0

    def y(self, value: float) -> float:
        return round(HEIGHT - value / self.top * HEIGHT, 1)


@dataclass(frozen=True, slots=True)
class Charts:
    grain: str
    slots: list[Interval]
    calls: Axis
    durations: Axis

    @property
    def timed(self) -> list[Interval]:
        return [slot for slot in self.slots if slot.summary.timed]

    @property
    def lines(self) -> list[tuple[Interval, Interval]]:
        """A line is not drawn across a time without calls."""
        return [pair for pair in pairwise(self.slots) if all(slot.summary.timed for slot in pair)]


@dataclass(frozen=True, slots=True)
class Traffic:
    total: Summary
    charts: Charts


async def traffic(queries: Queries, period: Period, skill: str | None = None) -> Traffic:
    """For one skill, or for the whole platform."""
    window, skills = WINDOWS[period], [skill] if skill else None
    total = await summarize(queries, window, skills=skills)
    series = await summarize(queries, window, ["at"], skills=skills)
    return Traffic(next(iter(total), Summary()), charts(series, window))


def charts(series: list[Summary], window: timedelta) -> Charts:
    """`series` is grouped by `at`."""
    grain, now = grain_for(window), datetime.now(UTC)
    step, known = _STEPS[grain], {summary.at: summary for summary in series}
    numbers = range((now - window - _EPOCH) // step, (now - _EPOCH) // step + 1)
    width, slots = 100 / len(numbers), []
    for at, number in enumerate(numbers):
        start = _EPOCH + number * step
        label = start.strftime("%b %d" if grain == "day" else "%H:%M")
        is_round, summary = number % _STEPS_A_LABEL[grain] == 0, known.get(start, Summary())
        slots.append(Interval(label, is_round, round(at * width, 3), round(width, 3), summary))
    most_calls = max(slot.summary.calls for slot in slots)
    slowest = max(slot.summary.p95_ms or 0 for slot in slots)
    return Charts(grain, slots, _axis(most_calls, _short), _axis(slowest, formats.milliseconds))


def _axis(highest: float, spell: Callable[[float], str]) -> Axis:
    half = max(highest / 2, 1)
    power = 10 ** math.floor(math.log10(half))
    step = next(factor * power for factor in (1, 2, 3, 4, 5, 6, 8, 10) if factor * power >= half)
    return Axis(2 * step, [spell(2 * step), spell(step), "0"])


def _short(count: float) -> str:
    return f"{count / 1e6:g}M" if count >= 1e6 else f"{count / 1e3:g}k" if count >= 1e3 else f"{count:g}"

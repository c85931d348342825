import datetime as dt
from collections.abc import Iterator
from itertools import islice
from typing import Annotated
from zoneinfo import ZoneInfo

from lib.calendars import Interval, busy_in
from lib.fields import CalendarText, ZoneName, zone_named
from pydantic import AwareDatetime, BaseModel, Field

from skillyard import Context, SkillError, skill

HORIZON = dt.timedelta(days=14)
STEP = dt.timedelta(minutes=30)
WORKING_HOURS = dt.time(9), dt.time(18)
PROPOSALS = 3


class Availability(BaseModel):
    available: bool
    conflicts: list[Interval]
    free_slots: list[Interval] = Field(description="If it is taken: the next free ones, on weekdays 9 to 18.")


@skill(
    version="1.0.0",
    effects="none",
    owner="workplace-team",
    category="meetings",
    examples=["does Thursday at ten clash with anything?", "find me a free hour", "下周二下午三点有空吗"],
)
def check_availability(
    ctx: Context,
    start: Annotated[AwareDatetime, Field(description="With its offset: 2027-01-12T15:00:00+08:00.")],
    timezone: ZoneName,
    duration_minutes: Annotated[int, Field(ge=1, le=1440)] = 60,
    busy: Annotated[
        list[Interval] | None, Field(max_length=5000, description="Times that are taken.")
    ] = None,
    calendar: CalendarText = None,
) -> Availability:
    """Check whether a time is free and propose other slots if it is not, as in "am I free on Tuesday at
    three?". It knows only the busy intervals and the iCalendar text that it is given, recurring and all-day
    events included. Not for booking the meeting.
    """
    zone = zone_named(timezone)
    # In UTC an hour is an hour, also on the night that the clocks change.
    start, length = start.astimezone(dt.UTC), dt.timedelta(minutes=duration_minutes)
    taken = list(busy or [])
    for index, interval in enumerate(taken):
        if interval.end <= interval.start:
            raise SkillError(f"busy[{index}]: `end` must be after `start`.")
    if calendar is not None:
        taken += busy_in(calendar, start, start + HORIZON + length, zone)
    conflicts = _overlapping(taken, start, start + length)
    slots = islice(_free_slots(taken, start, length, zone), PROPOSALS if conflicts else 0)
    return Availability(available=not conflicts, conflicts=conflicts, free_slots=list(slots))


def _overlapping(taken: list[Interval], start: dt.datetime, end: dt.datetime) -> list[Interval]:
    return sorted(
        (each for each in taken if each.start < end and start < each.end), key=lambda each: each.start
    )


def _free_slots(
    taken: list[Interval], after: dt.datetime, length: dt.timedelta, zone: ZoneInfo
) -> Iterator[Interval]:
    start = after.astimezone(zone).replace(minute=0, second=0, microsecond=0).astimezone(dt.UTC)
    while start < after + HORIZON:
        local, end = start.astimezone(zone), start + length
        opens, closes = (dt.datetime.combine(local, hour, zone) for hour in WORKING_HOURS)
        working = local.weekday() < 5 and opens <= start and end <= closes
        if start > after and working and not _overlapping(taken, start, end):
            yield Interval(start=local, end=end.astimezone(zone))
            start += STEP * -(-length // STEP)
        else:
            start += STEP

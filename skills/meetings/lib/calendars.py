"""Reads the busy stretches out of iCalendar text."""

import datetime as dt
from collections.abc import Iterator
from typing import Any
from zoneinfo import ZoneInfo

import icalendar
import recurring_ical_events
from pydantic import AwareDatetime, BaseModel

from skillyard import SkillError


class Interval(BaseModel):
    start: AwareDatetime
    end: AwareDatetime
    title: str | None = None


def busy_in(text: str, start: dt.datetime, end: dt.datetime, zone: ZoneInfo) -> list[Interval]:
    """Recurrences are expanded. All-day events and times with no zone are read in `zone`."""
    # The library compares those by the clock alone, so ask it for a day more on each side.
    margin = dt.timedelta(days=1)
    try:
        return [
            Interval(start=_aware(event.start, zone), end=_aware(event.end, zone), title=event.summary)
            for calendar in _calendars(text)
            for event in recurring_ical_events.of(calendar).between(start - margin, end + margin)
            if str(event.get("TRANSP")).upper() != "TRANSPARENT"
            and str(event.get("STATUS")).upper() != "CANCELLED"
        ]
    except (ValueError, KeyError) as error:
        raise SkillError(f"calendar: {str(error)[:200]}. Give the whole text of a valid .ics file.") from None


def _calendars(text: str) -> Iterator[icalendar.Component]:
    calendars = icalendar.Calendar.from_ical(text.lstrip("\ufeff \r\n").encode(), multiple=True)
    whole = text.rstrip().upper().endswith("END:VCALENDAR")
    if not (calendars and whole) or any(calendar.name != "VCALENDAR" for calendar in calendars):
        raise ValueError("it does not run from BEGIN:VCALENDAR to END:VCALENDAR")
    for calendar in calendars:
        if calendar.walk("VFREEBUSY"):
            raise ValueError("it has VFREEBUSY periods, which are read only from the `busy` argument")
        for event in calendar.walk("VEVENT"):
            _check(event)
        yield calendar


def _check(event: icalendar.Component) -> None:
    """The parser passes over what it cannot read, and a skipped event would look like free time."""
    name = f"the event {str(event.get('SUMMARY', ''))!r}"
    for field, problem in event.errors:
        if field in (None, "DTSTART", "DTEND", "DURATION", "RRULE", "RDATE", "EXDATE", "RECURRENCE-ID"):
            raise ValueError(f"{name} cannot be read: {problem}")
    if "DTSTART" not in event:
        raise ValueError(f"{name} has no DTSTART")
    start: Any = event["DTSTART"]
    if "TZID" in start.params and isinstance(start.dt, dt.datetime) and not start.dt.tzinfo:
        raise ValueError(f"{name} is in the unknown time zone {start.params['TZID']!r}")


def _aware(moment: dt.date, zone: ZoneInfo) -> dt.datetime:
    if not isinstance(moment, dt.datetime):
        return dt.datetime.combine(moment, dt.time(), zone)
    return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)

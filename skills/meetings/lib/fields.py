"""Arguments and results that the pack's skills share."""

import datetime as dt
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, Field

from skillyard import SkillError

MAX_ITEMS = 500

Title = Annotated[str, Field(min_length=1, max_length=200, description="The meeting's name.")]
Transcript = Annotated[
    str, Field(min_length=1, max_length=200_000, description="Plain text, notes, WebVTT or SRT.")
]
MeetingDate = Annotated[dt.date, Field(description='The day of the meeting; "tomorrow" counts from it.')]
ZoneName = Annotated[str, Field(max_length=64, description="An IANA time zone, such as Asia/Shanghai.")]
CalendarText = Annotated[
    str | None, Field(max_length=500_000, description="The text of an iCalendar (.ics) file.")
]


class ActionItem(BaseModel):
    task: str
    owner: str | None = None
    date: dt.date | None = None
    at: dt.datetime | None = Field(None, description="The exact time, where one was named.")
    minutes: int | None = Field(None, description="The length, where an end was named.")
    deadline: bool = Field(False, description="To be done by then, rather than at that time.")
    quote: str = Field("", description="The words that it came from.")

    def when(self) -> str:
        moment = (
            f"{self.at:%a %Y-%m-%d %H:%M}" if self.at else f"{self.date:%a %Y-%m-%d}" if self.date else ""
        )
        return f"by {moment}" if moment and self.deadline else moment


class Question(BaseModel):
    task: str
    question: str


class Findings(BaseModel):
    speakers: list[str]
    items: list[ActionItem]
    decisions: list[str]
    questions: list[Question] = Field(description="What was unclear. Ask the user; do not guess.")


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise SkillError(
            f"timezone: {name!r} is not an IANA time zone. Use a name such as Europe/London or Asia/Shanghai."
        ) from None

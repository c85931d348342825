"""The composite. It waits for an approval by being replayed, so it reads no clock and keeps no state."""

from typing import Annotated, Any, Literal

from lib.fields import ActionItem, CalendarText, Findings, MeetingDate, Question, Title, Transcript, ZoneName
from pydantic import BaseModel, Field

from skillyard import CallFailed, Context, skill

# Two calls a booking and five for the rest make 21, within a request's default budget of 25.
MAX_BOOKINGS = 8
DEFAULT_MINUTES = 60
ITEMS_IN_NOTIFICATION = 12


class Event(BaseModel):
    title: str
    uid: str
    start: str
    end: str
    ics: str


class Delivery(BaseModel):
    status: Literal["sent", "not_sent", "unknown"]
    delivered_to: Literal["webhook", "outbox"] | None = None
    reason: str | None = None
    call_id: str | None = None


class FollowUp(Findings):
    events: list[Event]
    minutes: str = Field(description="Markdown.")
    notification: Delivery | None


@skill(
    version="1.0.0",
    effects="none",
    uses=[
        "extract_actionable_items",
        "check_availability",
        "create_calendar_event",
        "generate_meeting_minutes",
        "send_project_notification",
    ],
    exposure="hot",
    owner="workplace-team",
    category="meetings",
    examples=["handle the follow-up from this call and tell the team", "根据这份会议记录安排日程并生成纪要"],
)
def process_meeting(
    ctx: Context,
    title: Title,
    transcript: Transcript,
    meeting_date: MeetingDate,
    timezone: ZoneName,
    calendar: CalendarText = None,
    project: Annotated[
        str | None, Field(min_length=1, max_length=200, description="The project to notify, if any.")
    ] = None,
) -> FollowUp:
    """Do a meeting's whole follow-up from its transcript, as in "wrap up today's meeting": find the action
    items by rules, write calendar files for the agreed times that are free, write the minutes and, once a
    person approves, notify the project. Not for only one of these steps, each of which has its own skill.
    """
    day = meeting_date.isoformat()
    found = Findings.model_validate(
        ctx.call("extract_actionable_items", transcript=transcript, meeting_date=day, timezone=timezone)
    )
    events = _book(ctx, found, timezone, calendar)
    facts = found.model_dump(mode="json")
    minutes = ctx.call(
        "generate_meeting_minutes",
        title=title,
        meeting_date=day,
        attendees=found.speakers,
        **{part: facts[part] for part in ("items", "decisions", "questions")},
    )
    delivery = _notify(ctx, project, f"{title}, {day}", found) if project else None
    return FollowUp(**facts, events=events, minutes=minutes["markdown"], notification=delivery)


def _book(ctx: Context, found: Findings, timezone: str, calendar: str | None) -> list[Event]:
    """An event for each agreed time that is free, and a question in `found` for each of the others."""
    events: list[Event] = []
    timed = [(item, item.at) for item in found.items if item.at and not item.deadline]
    for item, at in timed[:MAX_BOOKINGS]:
        slot = {"start": at.isoformat(), "duration_minutes": item.minutes or DEFAULT_MINUTES}
        busy = [event.model_dump(include={"title", "start", "end"}) for event in events]
        answer = ctx.call("check_availability", **slot, timezone=timezone, busy=busy, calendar=calendar)
        if answer["available"]:
            name = item.task[:200]
            events.append(
                Event(
                    title=name,
                    **ctx.call("create_calendar_event", **slot, title=name, description=item.quote),
                )
            )
        else:
            found.questions.append(_about_clash(item, answer))
    found.questions += [
        Question(task=item.task, question=f"Only {MAX_BOOKINGS} are booked at once. Book this one too?")
        for item, _ in timed[MAX_BOOKINGS:]
    ]
    return events


def _about_clash(item: ActionItem, answer: dict[str, Any]) -> Question:
    other = answer["conflicts"][0]["title"] or "another event"
    free = [ActionItem(task=item.task, at=slot["start"]).when() for slot in answer["free_slots"]]
    proposal = f"Would {free[0]} do?" if free else "When instead?"
    return Question(task=item.task, question=f"{item.when()} clashes with “{other}”. {proposal}")


def _notify(ctx: Context, project: str, heading: str, found: Findings) -> Delivery:
    lines = [
        "- " + ", ".join(part[:200] for part in (item.task, (item.owner or "")[:60], item.when()) if part)
        for item in found.items[:ITEMS_IN_NOTIFICATION]
    ]
    if more := len(found.items) - len(lines):
        lines.append(f"- and {more} more")
    if found.questions:
        lines.append(f"Open questions, in the minutes: {len(found.questions)}")
    try:
        sent = ctx.call("send_project_notification", project=project, message="\n".join([heading, *lines]))
    except CallFailed as failure:
        # The minutes and the events are worth having whatever became of the message.
        unknown = failure.status == "outcome_unknown"
        return Delivery(
            status="unknown" if unknown else "not_sent", reason=str(failure), call_id=failure.call_id
        )
    return Delivery(status="sent", delivered_to=sent["delivered_to"], call_id=sent["id"])

import datetime as dt
import hashlib

from lib import markdown
from lib.fields import ActionItem, Findings, MeetingDate, Title, Transcript, ZoneName
from pydantic import BaseModel, Field

from skillyard import Context, SkillError, skill

EARLIER_MEETINGS = 5
SEARCHED = 100


class Meeting(BaseModel):
    title: str
    date: dt.date
    decisions: list[str]
    items: list[ActionItem]


class Summary(BaseModel):
    markdown: str
    earlier: list[dt.date] = Field(description="The days of the earlier meetings that it draws on.")


@skill(
    version="1.0.0",
    effects="idempotent",
    uses=["extract_actionable_items"],
    owner="workplace-team",
    category="meetings",
    examples=["what is new since the last weekly sync?", "结合之前几次周会总结这次会议"],
)
def summarize_meeting_series(
    ctx: Context, title: Title, transcript: Transcript, meeting_date: MeetingDate, timezone: ZoneName
) -> Summary:
    """Summarise a meeting together with this user's earlier meetings of the same title, as in "sum up today's
    sync and remind me what we said before", and remember it for next time. It lists decisions and action
    items, found by rules. Not for booking or notifying, or for meetings that it was never given.
    """
    if ctx.user_id is None and ctx.session_id is None:
        raise SkillError(
            "Meetings are remembered for each user, so call this with a user_id or in a session."
        )
    found = Findings.model_validate(
        ctx.call(
            "extract_actionable_items",
            transcript=transcript,
            meeting_date=meeting_date.isoformat(),
            timezone=timezone,
        )
    )
    meeting = Meeting(title=title, date=meeting_date, decisions=found.decisions, items=found.items)
    earlier = _earlier(ctx, meeting)
    kept = meeting.model_dump(mode="json", exclude={"items": {"__all__": {"quote"}}}, exclude_defaults=True)
    # One key a series and day, so a retry or a corrected transcript replaces the entry.
    ctx.memory.set(f"{_series(title)} {meeting_date}", kept)
    blocks = [f"# {markdown.text(title)}", *_section(meeting, "This meeting")]
    blocks += markdown.bullets("### Open questions", (f"{q.task}: {q.question}" for q in found.questions))
    blocks += markdown.action_table("### Due since the last meeting", _fallen_due(earlier, meeting_date))
    blocks += [block for each in earlier for block in _section(each, "Earlier")]
    return Summary(markdown=markdown.document(*blocks), earlier=[each.date for each in earlier])


def _series(title: str) -> str:
    """One word, so that a search for it finds this series and no title that shares a word with it."""
    return hashlib.sha256(" ".join(title.casefold().split()).encode()).hexdigest()


def _earlier(ctx: Context, meeting: Meeting) -> list[Meeting]:
    series = _series(meeting.title)
    recalled = (Meeting.model_validate(hit["value"]) for hit in ctx.memory.search(series, limit=SEARCHED))
    before = (each for each in recalled if each.date < meeting.date)
    return sorted(before, key=lambda each: each.date, reverse=True)[:EARLIER_MEETINGS]


def _fallen_due(earlier: list[Meeting], today: dt.date) -> list[ActionItem]:
    items = (item for each in earlier for item in each.items)
    return [item for item in items if item.date and earlier[0].date <= item.date <= today]


def _section(meeting: Meeting, label: str) -> list[str]:
    return [
        f"## {label}: {meeting.date}",
        *markdown.bullets("### Decisions", meeting.decisions),
        *(markdown.action_table("### Action items", meeting.items) or ["No action items."]),
    ]

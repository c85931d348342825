from lib.extraction import extract
from lib.fields import Findings, MeetingDate, Transcript, ZoneName, zone_named

from skillyard import Context, skill


@skill(
    version="1.0.0",
    effects="none",
    owner="workplace-team",
    category="meetings",
    examples=[
        "who has to do what after this call?",
        "list the to-dos in these notes",
        "整理一下会议里的待办事项",
    ],
)
def extract_actionable_items(
    ctx: Context, transcript: Transcript, meeting_date: MeetingDate, timezone: ZoneName
) -> Findings:
    """Find the action items in an English or Chinese meeting transcript, each with its owner and date,
    as in "what did we agree to do, and by when?". It works by rules, so it can miss an indirect promise.
    Unclear dates come back as questions to put to the user. Not for writing minutes or booking anything.
    """
    return extract(transcript, meeting_date, zone_named(timezone))

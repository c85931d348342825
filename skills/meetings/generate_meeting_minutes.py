from typing import Annotated

from lib import markdown
from lib.fields import ActionItem, MeetingDate, Question, Title
from pydantic import BaseModel, Field

from skillyard import Context, skill


class Minutes(BaseModel):
    markdown: str


@skill(
    version="1.0.0",
    effects="none",
    owner="workplace-team",
    category="meetings",
    examples=["format these decisions and to-dos as minutes", "生成会议纪要"],
)
def generate_meeting_minutes(
    ctx: Context,
    title: Title,
    meeting_date: MeetingDate,
    items: Annotated[list[ActionItem], Field(description="The action items.")],
    attendees: Annotated[list[str] | None, Field(description="Their names.")] = None,
    decisions: Annotated[list[str] | None, Field(description="One sentence each.")] = None,
    questions: Annotated[list[Question] | None, Field(description="What is still unclear.")] = None,
) -> Minutes:
    """Write a meeting's minutes in Markdown from its attendees, decisions and action items, as in "write up
    the minutes". Not for a raw transcript: get its items from extract_actionable_items first.
    """
    present = f" · {markdown.text(', '.join(attendees))}" if attendees else ""
    return Minutes(
        markdown=markdown.document(
            f"# {markdown.text(title)}",
            f"{meeting_date:%A}, {meeting_date}{present}",
            *markdown.bullets("## Decisions", decisions or []),
            *(markdown.action_table("## Action items", items) or ["No action items."]),
            *markdown.bullets("## Open questions", (f"{q.task}: {q.question}" for q in questions or [])),
        )
    )

"""Memory belongs to one skill, so the skill that sends and the one that reads share this third one."""

import datetime as dt
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from skillyard import Context, skill


class Notification(BaseModel):
    id: str
    project: str
    message: str


@skill(
    version="1.0.0", effects="idempotent", exposure="internal", owner="workplace-team", category="meetings"
)
def outbox(
    ctx: Context,
    add: Annotated[Notification | None, Field(description="A notification to keep.")] = None,
    limit: Annotated[int, Field(ge=0, le=100, description="How many of the latest to return.")] = 0,
) -> list[dict[str, Any]]:
    """Keep and list a user's notifications where there is no webhook, as in "keep this for later".
    Not for models: they use send_project_notification and read_outbox.
    """
    scope: Literal["user", "caller"] = "user" if ctx.user_id or ctx.session_id else "caller"
    if add:
        kept_at = dt.datetime.now(dt.UTC).isoformat(timespec="seconds")
        ctx.memory.set(add.id, {**add.model_dump(), "kept_at": kept_at}, scope=scope)
    return [found["value"] for found in ctx.memory.search("", limit, scope=scope)] if limit else []

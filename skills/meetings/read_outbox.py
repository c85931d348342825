from typing import Annotated, Any

from pydantic import Field

from skillyard import Context, skill


@skill(
    version="1.0.0",
    effects="none",
    uses=["outbox"],
    owner="workplace-team",
    category="meetings",
    examples=["show the notifications that were not delivered anywhere", "看看发件箱里有什么"],
)
def read_outbox(
    ctx: Context, limit: Annotated[int, Field(ge=1, le=100, description="How many to list.")] = 20
) -> dict[str, Any]:
    """List the project notifications in this user's local outbox, newest first, as in "what is in my
    outbox?". Not for e-mail, or for notifications that went to a webhook.
    """
    return {"notifications": ctx.call("outbox", limit=limit)}

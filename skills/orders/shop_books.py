"""Memory belongs to one skill, so the skills that make and cancel an entry share this third one."""

from typing import Annotated

from pydantic import Field

from skillyard import Context, SkillError, skill


@skill(
    version="1.0.0",
    effects="idempotent",
    exposure="internal",
    max_concurrency=1,  # or two calls could both take the last one
    owner="shop-team",
    category="orders",
)
def shop_books(
    ctx: Context,
    book: Annotated[str, Field(description="Which stock, or whose coupons.")],
    entry: Annotated[str, Field(description="The reservation or coupon.")],
    amount: Annotated[int, Field(ge=0, description="0 strikes the entry out.")],
    most: Annotated[int, Field(description="What the book may add up to.")],
) -> int:
    """Write down a reservation or a coupon and give the new total, as in "book two kettles".
    Not for models: they use reserve_stock and issue_coupon.
    """
    entries = ctx.memory.get(book, {}, scope="caller")
    entries.pop(entry, None)
    if amount > (left := most - sum(entries.values())):
        raise SkillError(f"{book} has only {left} left, and {amount} is more than that.")
    ctx.memory.set(book, entries | ({entry: amount} if amount else {}), scope="caller")
    return most - left + amount

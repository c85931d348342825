from itertools import count

from skillyard import Context, skill


@skill(version="1.0.0", effects="none", uses=["fetch_page"], owner="demo", category="mishaps")
def runaway_search(ctx: Context) -> None:
    """Page through results that never end, as in "show me a budget stopping a loop". Not for real work."""
    for page in count(1):
        ctx.call("fetch_page", page=page)

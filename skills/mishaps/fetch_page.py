from skillyard import Context, skill


@skill(version="1.0.0", effects="none", exposure="internal", owner="demo", category="mishaps")
def fetch_page(ctx: Context, page: int) -> dict[str, int]:
    """Give a page that always has another after it, as in "fetch page 2". Not for real work."""
    return {"next_page": page + 1}

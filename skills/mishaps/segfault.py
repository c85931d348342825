import ctypes

from skillyard import Context, skill


@skill(version="1.0.0", effects="none", retry={"attempts": 1}, owner="demo", category="mishaps")
def segfault(ctx: Context) -> None:
    """Read address zero and die of it, as in "show me a crash being contained". Not for real work."""
    ctypes.string_at(0)

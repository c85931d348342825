import time

from skillyard import Context, skill

_kept: list[bytes] = []


@skill(version="1.0.0", effects="none")
def hold(path: str, megabytes: int = 30, seconds: float = 0.5) -> None:
    """Take memory, wait, and keep it after the call, as a loaded model would."""
    _kept.clear()
    _kept.append(b"x" * (megabytes << 20))
    time.sleep(seconds)


@skill(version="1.0.0", effects="none", uses=["hold"], timeout_seconds=300)
def spread_8(ctx: Context, path: str) -> None:
    """Gather 8 calls that hold memory."""
    ctx.gather([("hold", {"path": f"{path}{n}"}) for n in range(8)])


@skill(version="1.0.0", effects="none", uses=["spread_8"], timeout_seconds=300)
def spread_64(ctx: Context, path: str) -> None:
    """Gather 8 of those."""
    ctx.gather([("spread_8", {"path": f"{path}{n}"}) for n in range(8)])


@skill(version="1.0.0", effects="none", uses=["spread_64"], timeout_seconds=300)
def spread_512(ctx: Context, path: str) -> None:
    """Gather 8 of those, for 585 calls in all."""
    ctx.gather([("spread_64", {"path": f"{path}{n}"}) for n in range(8)])

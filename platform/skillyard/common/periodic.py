"""Work on the database that is done again and again, for as long as a process lives."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import structlog

from skillyard.errors import Unavailable

log = structlog.get_logger()


async def repeat(name: str, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        with suppress(Unavailable), failure_logged(name):
            await chore()
        await asyncio.sleep(seconds)


@contextmanager
def failure_logged(chore: str, **about: str) -> Iterator[None]:
    """A bug that one row brings out must not stop the work on the others. An outage stops all of it."""
    try:
        yield
    except Unavailable:
        raise
    except Exception:
        log.exception("chore_failed", chore=chore, **about)

"""Runs a periodic task for as long as its process lives, through outages and bugs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import structlog

from skillyard.errors import Unavailable

log = structlog.get_logger()


async def repeat(name: str, seconds: float, task: Callable[[], Awaitable[None]]) -> None:
    while True:
        with suppress(Unavailable), failure_logged(name):
            await task()
        await asyncio.sleep(seconds)


@contextmanager
def failure_logged(name: str, **about: str) -> Iterator[None]:
    """Logs an exception, so that a bug with one row does not stop work on the others. An outage is raised."""
    try:
        yield
    except Unavailable:
        raise
    except Exception:
        log.exception("chore_failed", chore=name, **about)

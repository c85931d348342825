"""Wakes whoever waits on a call when Postgres says that it changed."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import psycopg
from cachetools import FIFOCache

from skillyard.store.database import Database

# Most news is of root calls that ended on their worker, which no other worker needs to hear.
ROOTS_ENDED = "skillyard_roots_ended"
CHANGES = "skillyard_changes"

POLL_SECONDS = 1.0


class Watch:
    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()

    async def changed(self, seconds: float = POLL_SECONDS) -> None:
        """Returns on news since the last return, or after a while in case the news was lost."""
        alarm = asyncio.get_running_loop().call_later(min(seconds, POLL_SECONDS), self.wake)
        try:
            await self._changed.wait()
        finally:
            alarm.cancel()
        self._changed.clear()


class Watchers:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._listeners: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._recent_news: FIFOCache[str, None] = FIFOCache(4096)

    @contextmanager
    def watch(self, call_id: UUID) -> Iterator[Watch]:
        watch = Watch()
        with self.calling(call_id, watch.wake):
            yield watch

    @contextmanager
    def calling(self, call_id: UUID, on_news: Callable[[], None]) -> Iterator[None]:
        """News that came shortly before counts too, so a call may be read first and watched after."""
        name = str(call_id)
        if name in self._recent_news:
            on_news()
        self._listeners[name].append(on_news)
        try:
            yield
        finally:
            self._listeners[name].remove(on_news)
            if not self._listeners[name]:
                del self._listeners[name]

    def wake_all(self) -> None:
        for listeners in self._listeners.values():
            for on_news in listeners:
                on_news()

    async def listen(self, *channels: str) -> None:
        while True:
            with suppress(psycopg.OperationalError):
                async with await self._database.connect() as connection:
                    for channel in channels:
                        await connection.execute(f"LISTEN {channel}")
                    self.wake_all()
                    async for notice in connection.notifies():
                        self._recent_news[notice.payload] = None
                        for on_news in self._listeners.get(notice.payload, ()):
                            on_news()
            await asyncio.sleep(0.5)

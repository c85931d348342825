"""Wakes whoever waits on a call when Postgres says that it changed."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any
from uuid import UUID

import psycopg
from cachetools import FIFOCache

from skillyard.sdk.statuses import Status
from skillyard.store.database import Database
from skillyard.store.records import Call, Outcome

# Most news is of root calls that ended on their worker, which no other worker needs to hear.
ROOTS_ENDED = "skillyard_roots_ended"
CHANGES = "skillyard_changes"

POLL_SECONDS = 1.0

# A notice is a call's id. That of a plain success goes on to tell the rest, which saves its caller a query.
SUCCESS_NOTICE = """CASE WHEN progress IS NULL AND %(brief_result)s::text IS NOT NULL
    THEN json_build_array(attempts, started_at, finished_at, %(brief_result)s::text)::text ELSE '' END"""
_ID_LENGTH = 36
_BRIEF_CHARACTERS = 1000  # a notice holds 8,000 bytes


def brief_result(outcome: Outcome) -> str | None:
    return outcome.result if len(outcome.result or "") <= _BRIEF_CHARACTERS and not outcome.stale else None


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
        self._recent_news: FIFOCache[str, str] = FIFOCache(4096)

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

    def succeeded(self, call: Call) -> Call | None:
        """The call as it ended, if a notice told all of that."""
        if not (news := self._recent_news.get(str(call.id))):
            return None
        attempts, started, finished, result = json.loads(news)
        times: dict[str, Any] = {"started_at": started, "finished_at": finished}
        times = {name: moment and datetime.fromisoformat(moment) for name, moment in times.items()}
        return replace(call, status=Status.SUCCEEDED, result=result, attempts=attempts, **times)

    def is_watched(self, call_id: UUID) -> bool:
        return str(call_id) in self._listeners

    def wake(self, call_id: UUID | str) -> None:
        for on_news in self._listeners.get(str(call_id), ()):
            on_news()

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
                    await self._relay(connection)
            await asyncio.sleep(0.5)

    async def _relay(self, connection: psycopg.AsyncConnection[Any]) -> None:
        """Until the connection is lost. The driver's own iterator polls, and costs several times as much."""
        loop, socket, lost = asyncio.get_running_loop(), connection.fileno(), asyncio.Event()

        def read() -> None:
            try:
                connection.pgconn.consume_input()
            except psycopg.OperationalError:
                loop.remove_reader(socket)
                lost.set()
            while notice := connection.pgconn.notifies():
                payload = notice.extra.decode()
                self._recent_news[payload[:_ID_LENGTH]] = payload[_ID_LENGTH:]
                self.wake(payload[:_ID_LENGTH])

        loop.add_reader(socket, read)
        try:
            await lost.wait()
        finally:
            if not lost.is_set():
                loop.remove_reader(socket)

"""Wakes whoever waits on a call when Postgres says that it changed."""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import psycopg
import structlog
from cachetools import FIFOCache

from skillyard.errors import Unavailable
from skillyard.sdk.statuses import Status
from skillyard.store import chunks, lookups, transitions
from skillyard.store.chunks import Chunk
from skillyard.store.database import CONNECT_SECONDS, Database, time_limit
from skillyard.store.records import Call
from skillyard.store.server import NO_NOTIFICATIONS, notifications_arrive, send_notification

POLL_SECONDS = 1.0
HEARTBEAT_SECONDS = 5
_FIRST_POLL_SECONDS = 0.01  # where no notification can arrive
_LOOK_AGAIN_SECONDS = 60
_ID_LENGTH = 36  # A notification is a call's id, and then perhaps its result.

# A call's end is stamped a little before it is committed.
_COMMIT_MARGIN = timedelta(seconds=5)
_PROGRESS_SECONDS = 0.1

log = structlog.get_logger()


@dataclass
class Follower:
    """Is told of the progress and the chunks of a call, and of the calls below it."""

    on_progress: Callable[[Call], Awaitable[None]]
    on_chunk: Callable[[Chunk], Awaitable[None]]
    after: int = 0  # the number of the last chunk that it has
    through_people: bool = False  # it stays while the call waits for a person


class Watch:
    def __init__(self, first_poll: float = POLL_SECONDS) -> None:
        self._changed = asyncio.Event()
        self._poll = first_poll

    def wake(self) -> None:
        self._changed.set()

    async def changed(self, seconds: float = POLL_SECONDS) -> None:
        """Returns on news since the last return, or after a while in case the news was lost."""
        alarm = asyncio.get_running_loop().call_later(min(seconds, self._poll), self.wake)
        self._poll = min(self._poll * 1.5, POLL_SECONDS)
        try:
            await self._changed.wait()
        finally:
            alarm.cancel()
        self._changed.clear()


class Notifications:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._listeners: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._recent_news: FIFOCache[str, str] = FIFOCache(4096)
        self._first_poll = POLL_SECONDS
        self.is_closing = False
        self.listener = secrets.randbits(63)  # names this process's own channel

    async def wait(self, call: Call, seconds: float, follower: Follower | None = None) -> Call:
        """The call once it has ended, needs a person or will sleep for longer, or as it stands after `seconds`.

        Large arguments and results may be missing from it: `values` reads them.
        """
        if follower:
            return await self._follow(call, seconds, follower)
        if call.has_ended or call.needs_someone or seconds <= 0:
            return call
        until = time.monotonic() + seconds
        async with self.watch_call(call) as watch:
            while not (call.has_ended or call.needs_someone or self.is_closing):
                if (left := until - time.monotonic()) <= 0 or (call.waiting_for and call.sleeps_beyond(left)):
                    break
                await watch.changed(left)
                with suppress(Unavailable):  # The call was accepted, and a 503 would suggest otherwise.
                    call = self._succeeded(call) or await lookups.brief(self._database, call.id)
        return call

    async def _follow(self, call: Call, seconds: float, follower: Follower) -> Call:
        """The call is read before its chunks, so it is returned as ended only after the last of them."""
        until, looked_at, since = time.monotonic() + seconds, float("-inf"), call.read_at
        reported: dict[UUID, str | None] = {}
        latest = call
        async with self.watch_output(call) as watch:
            while True:
                left = until - time.monotonic()
                is_paused = (
                    latest.needs_someone or latest.sleeps_beyond(left)
                ) and not follower.through_people
                is_last = latest.has_ended or is_paused or self.is_closing or left <= 0
                # Finding the children's progress reads the whole request, so chunks do not each cause that.
                is_due = is_last or time.monotonic() - looked_at >= _PROGRESS_SECONDS
                with suppress(Unavailable):
                    below = []
                    if is_due:
                        below = await lookups.progressing_below(
                            self._database, latest, since - _COMMIT_MARGIN
                        )
                        looked_at, since = time.monotonic(), latest.read_at
                    for one in (*below, latest):
                        if one.progress != reported.get(one.id):
                            reported[one.id] = one.progress
                            await follower.on_progress(one)
                    await self._pass_chunks(latest, follower)
                    if is_last:
                        return latest
                    call = latest
                if self.is_closing or left <= 0:
                    return call
                await watch.changed(left if is_due else min(left, _PROGRESS_SECONDS))
                with suppress(Unavailable):
                    latest = await lookups.brief(self._database, call.id)

    async def _pass_chunks(self, call: Call, follower: Follower) -> None:
        has_more = True
        while has_more:
            found, has_more = await chunks.page(self._database, call, follower.after)
            for chunk in found:
                await follower.on_chunk(chunk)
                follower.after = chunk.number

    @asynccontextmanager
    async def watch_call(self, call: Call) -> AsyncIterator[Watch]:
        """Only the process that admitted a root call hears of its end, unless another asks to here."""
        with self.watch(call.id) as watch:
            if call.listener not in (None, self.listener) and not call.has_ended:
                with suppress(Unavailable):  # The poll will find it.
                    if not await transitions.drop_listener(self._database, call):
                        watch.wake()
            yield watch

    @asynccontextmanager
    async def watch_output(self, call: Call) -> AsyncIterator[Watch]:
        """Also wakes for chunks and progress anywhere in the call's tree."""
        async with self.watch_call(call) as watch:
            with self.calling(chunks.topic(call), watch.wake):
                yield watch

    def stop_waiting(self) -> None:
        """Lets waiting callers go with their calls still open, so that a shutdown is prompt."""
        self.is_closing = True
        self.wake_all()

    @contextmanager
    def watch(self, call_id: UUID) -> Iterator[Watch]:
        watch = Watch(self._first_poll)
        with self.calling(call_id, watch.wake):
            yield watch

    @contextmanager
    def calling(self, call_id: UUID, on_news: Callable[[], None]) -> Iterator[None]:
        """Calls `on_news` at each notification, and at once for a recent one, so a call may be read first."""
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

    def _succeeded(self, call: Call) -> Call | None:
        """The call as it ended, if a notification told all of that."""
        if not (news := self._recent_news.get(str(call.id))):
            return None
        attempts, started, finished, result = json.loads(news)
        times: dict[str, Any] = {"started_at": started, "finished_at": finished}
        times = {name: moment and datetime.fromisoformat(moment) for name, moment in times.items()}
        return call.replace(
            status=Status.SUCCEEDED, result=result, attempts=attempts, waiting_for=None, **times
        )

    def latest(self, name: UUID) -> str:
        """The payload of the last notification for `name`, or "" if there was none."""
        return self._recent_news.get(str(name), "")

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
        database, own = self._database, f"{transitions.ROOTS_ENDED}_{self.listener}"
        while True:
            pause = 0.5
            with suppress(Unavailable, psycopg.OperationalError):
                async with await database.connect() as connection:
                    # In transaction mode, a LISTEN would stay behind in a session that others share.
                    if not connection.is_pooled or await asyncio.to_thread(
                        notifications_arrive, database.url, database.direct_url
                    ):
                        with time_limit(connection, CONNECT_SECONDS):
                            await connection.execute("; ".join(f"LISTEN {name}" for name in (*channels, own)))
                        self._first_poll = POLL_SECONDS
                        self.wake_all()
                        await self._relay(connection, own)
                    else:
                        if self._first_poll == POLL_SECONDS:
                            log.warning("notifications_cannot_arrive", cause=NO_NOTIFICATIONS)
                        self._first_poll, pause = _FIRST_POLL_SECONDS, _LOOK_AGAIN_SECONDS
            await asyncio.sleep(pause)

    async def _relay(self, connection: psycopg.AsyncConnection[Any], own_channel: str) -> None:
        """Until the connection is lost. The driver's own iterator polls, and costs several times as much."""
        loop, socket, lost = asyncio.get_running_loop(), connection.fileno(), asyncio.Event()

        is_heard = True

        def read() -> None:
            nonlocal is_heard
            try:
                connection.pgconn.consume_input()
            except psycopg.OperationalError:
                loop.remove_reader(socket)
                lost.set()
            while notice := connection.pgconn.notifies():
                is_heard = True
                if not (payload := notice.extra.decode()):
                    continue
                self._recent_news[payload[:_ID_LENGTH]] = payload[_ID_LENGTH:]
                self.wake(payload[:_ID_LENGTH])

        loop.add_reader(socket, read)
        try:
            # After a failover this connection may stay open, to a server on which nothing happens any more.
            while not await _is_set_within(lost, HEARTBEAT_SECONDS):
                if not is_heard:
                    log.warning("notifications_lost")
                    return
                is_heard = False
                try:
                    await send_notification(self._database, own_channel)
                except Unavailable:
                    is_heard = True  # No heartbeat was sent, so its absence proves nothing.
        finally:
            if not lost.is_set():
                loop.remove_reader(socket)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()

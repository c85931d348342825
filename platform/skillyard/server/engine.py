"""The parts that every orchestrator and worker has, put together."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from skillyard.auth.keys import Key, Keys
from skillyard.calls.admission import Admission
from skillyard.calls.decisions import Decisions
from skillyard.calls.requests import Requests
from skillyard.calls.sessions import Sessions
from skillyard.calls.submissions import Digests
from skillyard.common.settings import Settings
from skillyard.common.traces import Traces
from skillyard.errors import Unavailable
from skillyard.messaging.broker import Broker
from skillyard.messaging.events import Announcer
from skillyard.messaging.notifications import Watchers
from skillyard.registry.catalog import Catalog
from skillyard.store import lookups
from skillyard.store.database import Database
from skillyard.store.pipeline import PipelinedConnection
from skillyard.store.records import Call

if TYPE_CHECKING:
    from skillyard.drafts.drafts import Drafts
    from skillyard.drafts.test_runs import TestRuns
    from skillyard.search.service import Search

OnProgress = Callable[[Call], Awaitable[None]]


class Engine:
    def __init__(self, settings: Settings, database: Database, broker: Broker, digests: Digests) -> None:
        self.settings = settings
        self.database = database
        self.pipeline = PipelinedConnection(database)
        self.broker = broker
        self.digests = digests
        self.catalog = Catalog(database)
        self.keys = Keys(database)
        self.sessions = Sessions(database, self.catalog)
        self.requests = Requests(self.pipeline, self.catalog, self.sessions)
        self.watchers = Watchers(database)
        self.traces = Traces()
        self.announcer = Announcer(broker, self.traces)
        self.admission = Admission(self)
        self.decisions = Decisions(self)
        self.is_closing = False

    @cached_property
    def search(self) -> "Search":
        from skillyard.search.service import Search  # with numpy, which workers do without

        return Search(self.settings, self.database, self.catalog)

    def drafts(self, key: Key) -> "Drafts":
        from skillyard.drafts.drafts import Drafts  # with the YAML parser, which workers do without

        return Drafts(self.settings, self.database, self.catalog, self.keys, key)

    def test_runs(self, key: Key) -> "TestRuns":
        from skillyard.drafts.test_runs import TestRuns

        return TestRuns(self.settings, self.database, self.catalog, self.requests, self.admission, key)

    async def wait(self, call: Call, seconds: float, on_progress: OnProgress | None = None) -> Call:
        """The call once it has ended or needs a person, or as it stands after `seconds`.

        Large arguments and results may be missing from it: `values` reads them.
        """
        reported = None
        async for call in self.follow(call, seconds):  # noqa: B020
            if on_progress and call.progress not in (None, reported):
                reported = call.progress
                await on_progress(call)
        return call

    async def follow(self, call: Call, seconds: float) -> AsyncIterator[Call]:
        """The call each time that it may have changed, for as long as `wait` would wait."""
        if call.has_ended or call.needs_approval or seconds <= 0:
            return
        until = time.monotonic() + seconds
        with self.watchers.watch(call.id) as watch:
            while not (call.has_ended or call.needs_approval or self.is_closing):
                if (left := until - time.monotonic()) <= 0:
                    return
                await watch.changed(left)
                try:
                    call = self.watchers.succeeded(call) or await lookups.brief(self.database, call.id)
                except Unavailable:
                    continue  # it was accepted, and a 503 now would suggest otherwise
                yield call

    def stop_waiting(self) -> None:
        """Lets waiting callers go with their calls still open, so that a shutdown is prompt."""
        self.is_closing = True
        self.watchers.wake_all()


@asynccontextmanager
async def open_engine(settings: Settings) -> AsyncIterator[Engine]:
    async with (
        Database(settings.address("database_url"), connections=settings.database_connections) as database,
        Broker(settings.address("broker_url")) as broker,
    ):
        engine = Engine(settings, database, broker, await Digests.of_installation(database))
        await engine.catalog.refresh()
        try:
            async with engine.pipeline:
                yield engine
        finally:
            await engine.traces.flush()


@asynccontextmanager
async def in_background(*jobs: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Runs `jobs` beside the block. If one fails, so does the block: half a process is worse than none."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        yield
        for task in tasks:
            task.cancel()

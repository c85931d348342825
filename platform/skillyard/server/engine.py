"""The parts that every orchestrator and worker has, put together."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from skillyard.auth.consent import Consents
from skillyard.auth.keys import Key, Keys
from skillyard.auth.providers import Providers
from skillyard.auth.tokens import UserTokens
from skillyard.calls.admission import Admission
from skillyard.calls.claims import Claims
from skillyard.calls.decisions import Decisions
from skillyard.calls.erasure import Eraser
from skillyard.calls.files import Files
from skillyard.calls.lifecycle import Lifecycle
from skillyard.calls.policies.approval import Approvals
from skillyard.calls.policies.backlog import Backlog
from skillyard.calls.policies.base import Policy
from skillyard.calls.policies.breaker import CircuitBreaker
from skillyard.calls.policies.cache import ResultCache
from skillyard.calls.policies.connections import UserConnections
from skillyard.calls.policies.files import FileArguments
from skillyard.calls.policies.limits import SkillLimits
from skillyard.calls.policies.loop_guard import LoopGuard
from skillyard.calls.policies.resent_program import ResentProgram
from skillyard.calls.policies.spending import Spending
from skillyard.calls.policies.start_time import StartTime
from skillyard.calls.policies.twins import UnknownTwins
from skillyard.calls.policies.window import WindowBudget
from skillyard.calls.requests import Requests
from skillyard.calls.retries import Retries
from skillyard.calls.schedules import Schedules
from skillyard.calls.sessions import Sessions
from skillyard.calls.signals import Signals
from skillyard.calls.submissions import Digests
from skillyard.calls.undo import Unwinder
from skillyard.common.encryption import Cipher, cipher_of
from skillyard.common.settings import Settings
from skillyard.common.traces import Traces
from skillyard.messaging.broker import Broker
from skillyard.messaging.callbacks import Callbacks
from skillyard.messaging.events import Events
from skillyard.messaging.notifications import Notifications
from skillyard.registry.catalog import Catalog
from skillyard.server.reconciler import Reconciler
from skillyard.store.database import Database
from skillyard.store.encrypted import require_key
from skillyard.store.pipeline import PipelinedConnection
from skillyard.store.requests import digest_key
from skillyard.store.server import require_same_database

if TYPE_CHECKING:
    from skillyard.auth.single_sign_on import SingleSignOn
    from skillyard.drafts.drafts import Drafts
    from skillyard.drafts.test_runs import TestRuns
    from skillyard.search.service import Search


class Engine:
    """Only the ways in and a process's own wiring hold this. They hand each part what that part uses."""

    def __init__(
        self, settings: Settings, database: Database, broker: Broker, digests: Digests, cipher: Cipher
    ) -> None:
        self.cipher = cipher
        self.settings, self.database, self.broker, self.digests = settings, database, broker, digests
        self.pipeline = pipeline = PipelinedConnection(database)
        self.catalog = catalog = Catalog(database)
        self.keys = Keys(database)
        self.sessions = Sessions(pipeline, catalog, cipher)
        self.requests = requests = Requests(pipeline, catalog, self.sessions, cipher)
        self.notifications = Notifications(database)
        self.traces = Traces()
        self.events = events = Events(broker, self.traces)
        self.files = Files(settings, database, digests)
        self.providers = Providers(database, cipher)
        self.tokens = UserTokens(database, cipher, self.providers)
        policies: list[Policy] = [
            WindowBudget(settings, database),
            LoopGuard(pipeline),
            FileArguments(pipeline),
            # Before the breaker and the limits, so that a call that must wait takes no turn.
            UserConnections(database, self.tokens, settings.connection_wait_seconds),
            CircuitBreaker(database),  # before the cache, which may turn a fault into a stale result
            SkillLimits(database, catalog, broker),
            UnknownTwins(pipeline),  # after the limits, to see how the last holder of a permit ended
            ResentProgram(pipeline),
            Approvals(settings, database, catalog, cipher),
            StartTime(),  # before the cache, whose result would be old by then
            ResultCache(pipeline, cipher),
            Backlog(database, settings.max_backlog),
            Spending(database),  # last: it charges only what every other policy lets start
        ]
        self.admission = Admission(
            settings,
            database,
            pipeline,
            digests,
            cipher,
            catalog,
            requests,
            self.traces,
            broker,
            events,
            policies,
            self.notifications.listener,
        )
        self.lifecycle = lifecycle = Lifecycle(
            database, pipeline, catalog, broker, events, self.notifications, policies
        )
        self.consents = Consents(database, cipher, self.providers, self.tokens, lifecycle.wake_due)
        self.signals = Signals(settings, database, digests, lifecycle.wake_due)
        self.claims = Claims(pipeline, catalog, lifecycle, policies, settings.lease_seconds)
        self.unwinder = unwinder = Unwinder(
            settings, database, cipher, catalog, self.keys, requests, self.admission, lifecycle
        )
        self.decisions = Decisions(settings, database, digests, cipher, catalog, broker, lifecycle, unwinder)
        self.schedules = Schedules(settings, database, cipher, self.keys, requests, self.admission)
        self.retries = Retries(database, cipher, catalog, self.keys, requests, self.admission)
        self.callbacks = Callbacks(settings, database, cipher)
        self.eraser = Eraser(database, lifecycle)
        self.reconciler = Reconciler(
            settings.lease_seconds, database, catalog, broker, lifecycle, unwinder, policies
        )

    @cached_property
    def search(self) -> "Search":
        from skillyard.search.service import Search  # with numpy, which workers do without

        return Search(self.settings, self.database, self.catalog)

    @cached_property
    def single_sign_on(self) -> "SingleSignOn | None":
        if not self.settings.has_oidc:
            return None
        from skillyard.auth.single_sign_on import SingleSignOn  # with Authlib, which is slow to import

        return SingleSignOn(self.settings, self.database, self.keys)

    def drafts(self, key: Key) -> "Drafts":
        from skillyard.drafts.drafts import Drafts  # with the YAML parser, which workers do without

        return Drafts(self.settings, self.database, self.catalog, self.keys, key)

    def test_runs(self, key: Key) -> "TestRuns":
        from skillyard.drafts.test_runs import TestRuns

        return TestRuns(self.settings, self.database, self.catalog, self.requests, self.admission, key)


@asynccontextmanager
async def open_engine(settings: Settings) -> AsyncIterator[Engine]:
    cipher = cipher_of(settings)
    async with (
        Database(
            settings.address("database_url"),
            connections=settings.database_connections,
            direct_url=settings.database_direct_url,
        ) as database,
        Broker(settings.address("broker_url")) as broker,
    ):
        await asyncio.to_thread(require_key, settings.address("database_url"), cipher)
        if direct_url := settings.database_direct_url:
            await asyncio.to_thread(require_same_database, database.url, direct_url)
        engine = Engine(settings, database, broker, Digests(await digest_key(database)), cipher)
        await engine.catalog.refresh()
        try:
            async with engine.pipeline:
                yield engine
        finally:
            await engine.tokens.finish_refreshes()
            await engine.traces.flush()


@asynccontextmanager
async def in_background(*jobs: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Runs `jobs` beside the block. If one fails, so does the block: half a process is worse than none."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        try:
            yield
        finally:
            # An error in a job's clean-up hides its cancellation, and jobs carry on after an outage.
            # So each is cancelled until it ends.
            while running := [task for task in tasks if task.cancel()]:
                await asyncio.wait(running, timeout=2)

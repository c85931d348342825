"""Claims calls, has runners execute them, and keeps their leases."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from uuid import UUID
from weakref import WeakValueDictionary

import structlog

from skillyard.calls.claims import Claims
from skillyard.calls.lifecycle import Claim
from skillyard.calls.undo import Unwinder
from skillyard.common.periodic import failure_logged
from skillyard.common.settings import MIB, Settings
from skillyard.errors import SkillyardError, Unavailable
from skillyard.manifest.version import SkillVersion
from skillyard.messaging.broker import Broker, Message
from skillyard.messaging.events import Events
from skillyard.sdk.statuses import Status
from skillyard.server.engine import Engine, in_background, open_engine
from skillyard.store import leases, lookups, transitions, values
from skillyard.store.database import Database, until_available
from skillyard.store.records import Call, Undoing
from skillyard.store.transitions import CHANGES
from skillyard_worker.attempt import Attempt
from skillyard_worker.fair_shares import FairShares
from skillyard_worker.health import Health
from skillyard_worker.hosting import Hosting, address_of
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.pool import RunnerPool
from skillyard_worker.isolation.preflight import unenforced
from skillyard_worker.isolation.refusals import NOEXEC
from skillyard_worker.memory import MemoryBudget, Reservation
from skillyard_worker.slot import OnSuccess, Slot

RENEWALS_A_LEASE = 5
LOOK_AGAIN_SECONDS = 0.25
FORWARDED_AT_ONCE = 32  # for each MCP server

log = structlog.get_logger()


@dataclass
class Supervisor:
    name: str
    slots: int
    served: list[str]
    settings: Settings
    database: Database
    broker: Broker
    events: Events
    claims: Claims
    unwinder: Unwinder
    shares: FairShares
    runners: RunnerPool
    memory: MemoryBudget
    health: Health
    hosting: Hosting
    new_attempt: Callable[[Claim, Slot, Reservation], Attempt]

    def __post_init__(self) -> None:
        self.is_closing = False
        self.unenforced = unenforced(self.settings)
        self._claiming: set[UUID] = set()
        self._waiting_for_memory: set[UUID] = set()
        self._attempts: set[Attempt] = set()
        self._busy_slots = 0
        # Celery sends no more than there are slots, except after it has reconnected.
        self._free_slots = asyncio.Semaphore(self.slots)
        self._forwarded: dict[UUID, asyncio.Task[None]] = {}
        self._places: WeakValueDictionary[UUID, asyncio.Semaphore] = WeakValueDictionary()

    @property
    def queues(self) -> list[str]:
        """Those whose calls can run here just now. A parent leaves its other children to other workers."""
        return [] if self.health.trouble else self.served

    @property
    def paused_for(self) -> str | None:
        if self._waiting_for_memory and not self.health.trouble:
            return f"its memory budget of {self.memory.limit // MIB:,} MB is used up"
        return self.health.trouble

    async def deliver(self, message: Message) -> None:
        """Returns when the call, and every child that it ran here, has let go of its runner."""
        async with self._free_slots:
            call_id = message.call_id if self.health.trouble else await self.shares.call_for(message)
            if (reservation := await self._make_room(call_id)) is None:
                return
            self._busy_slots += 1
            try:
                async with Slot(self) as slot:
                    await self._run(call_id, slot, reservation)
            finally:
                self._busy_slots -= 1

    def take_forwarded(self, news: str) -> None:
        """Runs a call that another worker found to be for a server here.

        It takes no slot, or two workers whose slots all waited for each other's servers would deadlock.
        """

        def place(of: UUID) -> asyncio.Semaphore:
            return self._places.setdefault(of, asyncio.Semaphore(FORWARDED_AT_ONCE))

        async def deliver() -> None:
            # A flood waits for its user's places, so it never stands in the server's line ahead of another user.
            async with place(user), place(lease_id):
                with suppress(Unavailable), failure_logged("take_forwarded", call_id=str(call_id)):
                    if not self.is_closing and (reservation := await self._make_room(call_id)):
                        async with Slot(self) as slot:
                            await self._run(call_id, slot, reservation)

        if news and not self.is_closing:
            lease_id, user, call_id = map(UUID, news.split())
            if call_id not in self._forwarded:
                self._forwarded[call_id] = task = asyncio.create_task(deliver())
                task.add_done_callback(lambda _: self._forwarded.pop(call_id))

    async def stop_hosting(self) -> None:
        """Forwarded calls that have not begun stay queued, for the next host."""
        self.is_closing = True
        await asyncio.gather(*self._forwarded.values())
        await self.hosting.close()

    async def run(self, child: Call, slot: Slot, on_success: OnSuccess | None = None) -> Call | None:
        """One attempt at a child. Gives it as it then stands, or None if it could not be taken just now."""
        reservation = await self.memory.reserve(child)
        return await self._run(child.id, slot, reservation, on_success) if reservation else None

    async def _run(
        self, call_id: UUID, slot: Slot, reservation: Reservation, on_success: OnSuccess | None = None
    ) -> Call | None:
        try:
            if (claim := await self._claim(call_id)) is None:
                return None
            self.memory.resize(reservation, claim.skill.id)
            # This runs once the runner has its job, so the two work side by side.
            asyncio.get_running_loop().call_soon(self.events.started, claim.call.replace())
            self._attempts.add(attempt := self.new_attempt(claim, slot, reservation))
            try:
                call = await attempt.run(on_success)
            finally:
                self._attempts.remove(attempt)
        finally:
            self.memory.release(reservation)
        call = call and values.without_large(call)
        return call and await self.unwind(call, slot)

    async def _make_room(self, call_id: UUID) -> Reservation | None:
        """A call that cannot start is offered to other workers, and its slot is held so that no more come."""
        if self.health.trouble:
            await self._pass_on(call_id)
            while self.health.trouble and not self.is_closing:
                await asyncio.sleep(LOOK_AGAIN_SECONDS)
            return None
        # A message does not name its skill. While the largest would fit, no query is needed to find out.
        if reservation := self.memory.reserve_now(None):
            return reservation
        call = await until_available(lambda: lookups.without_values(self.database, call_id))
        if call_id in self._waiting_for_memory:  # the offer came back to this worker
            await asyncio.sleep(LOOK_AGAIN_SECONDS)
            await self._pass_on(call_id)
            return None
        return await self._wait_for_memory(call) if call and call.status == Status.QUEUED else None

    async def _wait_for_memory(self, call: Call) -> Reservation | None:
        self._waiting_for_memory.add(call.id)
        try:
            if reservation := await self.memory.reserve(call, LOOK_AGAIN_SECONDS):
                return reservation
            await self._pass_on(call.id)
            while (reservation := await self.memory.reserve(call)) is None:
                # The child that a stalled worker needs may be among the messages behind this one.
                if self.memory.is_stalled or self.health.trouble or self.is_closing:
                    return None
            return reservation
        finally:
            self._waiting_for_memory.remove(call.id)

    async def _pass_on(self, call_id: UUID) -> None:
        with suppress(Unavailable):  # the reconciler will replace the message
            self.broker.enqueue(*await transitions.republish(self.database, call_id))

    async def unwind(self, call: Call, slot: Slot) -> Call:
        """Run the call's undos in this slot for as long as none must wait. The reconciler does the rest."""
        with suppress(Unavailable):
            while call.undoing == Undoing.UNDER_WAY:
                call, children = await self.unwinder.advance(call)
                due = next((child for child in children if child.is_due and child.queue in self.queues), None)
                if due is None or await self.run(due, slot) is None:
                    break
        return call

    async def _claim(self, call_id: UUID) -> Claim | None:
        if call_id in self._claiming:
            return None
        self._claiming.add(call_id)
        try:
            while True:
                try:
                    return await self.claims.take(call_id, self.name, self._warm_up, self.hosting.route)
                except Unavailable:
                    if all(attempt.call.id != call_id for attempt in self._attempts):
                        await until_available(lambda: transitions.disown(self.database, call_id, self.name))
                    await asyncio.sleep(0.1)
        finally:
            self._claiming.remove(call_id)

    async def keep_leases(self, database: Database) -> None:
        lease = self.settings.lease_seconds
        while True:
            await until_available(lambda: self._renew(database, lease))
            await asyncio.sleep(lease / RENEWALS_A_LEASE)

    async def _renew(self, database: Database, lease: float) -> None:
        attempts, until = list(self._attempts), time.monotonic() + lease
        servers = dict(self.hosting.leases)
        heartbeat = leases.Heartbeat(
            name=self.name,
            queues=self.served,
            slots=self.slots,
            busy=self._busy_slots,
            unenforced=self.unenforced,
            leases=[*self._claiming, *(attempt.call.id for attempt in attempts), *servers],
            paused_for=self.paused_for,
            memory_used=self.runners.memory_used,
            memory_budget=self.memory.limit,
        )
        running = await leases.renew(database, heartbeat, lease)
        for server in servers.values():
            server.renew(until)
        for attempt in self._attempts.intersection(attempts):
            if (attempt.call.id, attempt.call.claims) in running:
                attempt.renew(until)
            else:
                attempt.check_still_claimed()
        await self.shares.set_clock(database)

    async def _warm_up(self, skill: SkillVersion) -> None:
        with suppress(LoadFailed):  # the attempt will meet this again, and record it
            if not self.runners.is_warm(skill, secrets := self.runners.secrets(skill)):
                (await self.runners.acquire(skill, secrets)).release()


@asynccontextmanager
async def supervising(
    settings: Settings, name: str, slots: int, queues: list[str]
) -> AsyncIterator[Supervisor]:
    # One of the pool's connections is set apart for leases, since skills can keep all the others busy.
    shared = settings.model_copy(update={"database_connections": max(settings.database_connections - 1, 1)})
    async with (
        open_engine(shared) as engine,
        Database(settings.address("database_url"), connections=1) as for_leases,
    ):

        async def fetch_bundle(digest: str) -> bytes:
            return await until_available(lambda: engine.catalog.bundle(digest))

        async with RunnerPool(settings, fetch_bundle) as runners:
            supervisor = _assemble(engine, runners, name, slots, queues)
            for gap in supervisor.unenforced:
                log.warning("sandbox_incomplete", not_enforced=gap)
            if runners.workspace.is_noexec:
                log.warning("cache_noexec", folder=str(settings.cache_dir), effect=NOEXEC)
            await runners.measure()
            await supervisor.health.check()
            async with in_background(
                supervisor.health.watch(),
                supervisor.memory.watch(),
                supervisor.hosting.watch(),
                engine.catalog.follow(),
                engine.notifications.listen(CHANGES),
                supervisor.keep_leases(for_leases),
                _fail_when_broken(runners),
            ):
                news, address = engine.notifications, address_of(name)
                with news.calling(address, lambda: supervisor.take_forwarded(news.latest(address))):
                    yield supervisor
                await supervisor.stop_hosting()
        with suppress(Unavailable):
            await leases.sign_off(for_leases, name)


def _assemble(engine: Engine, runners: RunnerPool, name: str, slots: int, queues: list[str]) -> Supervisor:
    settings, database = engine.settings, engine.database
    memory, health = MemoryBudget(settings, runners), Health(runners)
    local = runners, memory, health, Hosting(name, queues, settings, database, runners, memory, health)
    shared = (
        engine.digests,
        engine.cipher,
        engine.keys,
        engine.tokens,
        engine.requests,
        engine.admission,
        engine.lifecycle,
        engine.notifications,
    )

    def new_attempt(claim: Claim, slot: Slot, reservation: Reservation) -> Attempt:
        return Attempt(claim, slot, reservation, settings, database, *shared, *local)

    shares = FairShares(engine.pipeline, engine.broker, queues)
    parts = engine.broker, engine.events, engine.claims, engine.unwinder, shares
    return Supervisor(name, slots, queues, settings, database, *parts, *local, new_attempt)


async def _fail_when_broken(runners: RunnerPool) -> None:
    await runners.broken()
    raise SkillyardError("The watchdog has died, and no limit can be enforced without it.")

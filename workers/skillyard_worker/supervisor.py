"""Claims calls, has runners execute them, and keeps their leases."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from uuid import UUID

import structlog

from skillyard.calls import leases, transitions, unwinding, values
from skillyard.calls.claims import Claim, Claims
from skillyard.calls.engine import Engine, in_background, open_engine
from skillyard.calls.records import Call, Undoing
from skillyard.calls.watchers import CHANGES
from skillyard.errors import SkillyardError, Unavailable
from skillyard.registry.catalog import SkillVersion
from skillyard.settings import Settings
from skillyard.store.database import Database, until_available
from skillyard_worker.attempt import Attempt
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.pool import Runners
from skillyard_worker.isolation.sandbox.policy import unenforced
from skillyard_worker.slot import Slot

RENEWALS_A_LEASE = 5

log = structlog.get_logger()


class Supervisor:
    def __init__(self, engine: Engine, runners: Runners, name: str, slots: int, queues: list[str]) -> None:
        self.engine = engine
        self.runners = runners
        self.name = name
        self.queues = queues
        self.unenforced = unenforced(engine.settings)
        self.claims = Claims(engine, name, self._warm_up)
        self._claiming: set[UUID] = set()
        self._attempts: set[Attempt] = set()
        self._slots, self._busy_slots = slots, 0
        # Celery sends no more than there are slots, except after it has reconnected.
        self._free_slots = asyncio.Semaphore(slots)

    async def deliver(self, call_id: UUID) -> None:
        """Returns when the call, and every child that it ran here, has let go of its runner."""
        async with self._free_slots:
            self._busy_slots += 1
            try:
                async with Slot() as slot:
                    await self.run(call_id, slot)
            finally:
                self._busy_slots -= 1

    async def run(self, call_id: UUID, slot: Slot) -> Call | None:
        """One attempt at a call. Gives the call as it then stands, or None if it was not there to take."""
        if (claim := await self._claim(call_id)) is None:
            return None
        attempt = Attempt(self, claim, slot)
        self._attempts.add(attempt)
        try:
            with attempt.turn:
                call = await attempt.run()
        finally:
            self._attempts.remove(attempt)
        call = call and values.without_large(call)
        return call and await self.unwind(call, slot)

    def gather_width(self) -> Callable[[], AbstractAsyncContextManager[object]]:
        """For one parent: what each of its children enters in order to run in its slot."""
        places = asyncio.Semaphore(self.engine.settings.gather_width)
        return lambda: places

    async def unwind(self, call: Call, slot: Slot) -> Call:
        """Run the call's undos in this slot for as long as none must wait. The reconciler does the rest."""
        with suppress(Unavailable):
            while call.undoing == Undoing.UNDER_WAY:
                call, children = await unwinding.advance(self.engine, call)
                due = next((child for child in children if child.is_due and child.queue in self.queues), None)
                if due is None or await self.run(due.id, slot) is None:
                    break
        return call

    async def _claim(self, call_id: UUID) -> Claim | None:
        if call_id in self._claiming:
            return None
        self._claiming.add(call_id)
        try:
            while True:
                try:
                    return await self.claims.take(call_id)
                except Unavailable:
                    if all(attempt.call.id != call_id for attempt in self._attempts):
                        await until_available(
                            lambda: transitions.disown(self.engine.database, call_id, self.name)
                        )
                    await asyncio.sleep(0.1)
        finally:
            self._claiming.remove(call_id)

    async def keep_leases(self, database: Database) -> None:
        lease = self.engine.settings.lease_seconds
        while True:
            await until_available(lambda: self._renew(database, lease))
            await asyncio.sleep(lease / RENEWALS_A_LEASE)

    async def _renew(self, database: Database, lease: float) -> None:
        attempts, until = list(self._attempts), time.monotonic() + lease
        heartbeat = leases.Heartbeat(
            name=self.name,
            queues=self.queues,
            slots=self._slots,
            busy=self._busy_slots,
            unenforced=self.unenforced,
            leases=[*self._claiming, *(attempt.call.id for attempt in attempts)],
        )
        running = await leases.renew(database, heartbeat, lease)
        for attempt in self._attempts.intersection(attempts):
            if (attempt.call.id, attempt.call.claims) in running:
                attempt.renew(until)
            else:
                attempt.check_standing()

    async def _warm_up(self, skill: SkillVersion) -> None:
        if not self.runners.is_warm(skill):
            with suppress(LoadFailed):  # the attempt will meet this again, and record it
                (await self.runners.acquire(skill)).release()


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

        async with Runners(settings, fetch_bundle, concurrency=slots) as runners:
            supervisor = Supervisor(engine, runners, name, slots, queues)
            for gap in supervisor.unenforced:
                log.warning("sandbox_incomplete", not_enforced=gap)
            async with in_background(
                engine.catalog.follow(),
                engine.watchers.listen(CHANGES),
                supervisor.keep_leases(for_leases),
                _fail_when_broken(runners),
            ):
                yield supervisor
        with suppress(Unavailable):
            await leases.sign_off(for_leases, name)


async def _fail_when_broken(runners: Runners) -> None:
    await runners.broken()
    raise SkillyardError("The watchdog has died, and no limit can be enforced without it.")

"""Claims calls, has runners execute them, and keeps their leases."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from uuid import UUID

import structlog

from skillyard.calls import transitions, unwinding
from skillyard.calls.claims import Claim, Claims
from skillyard.calls.engine import Engine, in_background, open_engine
from skillyard.calls.records import Call, Undoing
from skillyard.calls.watchers import CHANGES
from skillyard.errors import SkillyardError, Unavailable
from skillyard.registry.catalog import SkillVersion
from skillyard.settings import Settings
from skillyard.store.database import until_available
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
            call = await attempt.run()
        finally:
            self._attempts.remove(attempt)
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

    async def keep_leases(self) -> None:
        lease = self.engine.settings.lease_seconds
        while True:
            try:
                await self._renew(lease)
                await self._report_presence(lease)
                await asyncio.sleep(lease / RENEWALS_A_LEASE)
            except Unavailable:
                await asyncio.sleep(0.25)

    async def _renew(self, lease: float) -> None:
        if not (attempts := list(self._attempts)):
            return
        until = time.monotonic() + lease
        renewed = await transitions.renew(self.engine.database, [attempt.call for attempt in attempts], lease)
        kept = {attempt for attempt in attempts if (attempt.call.id, attempt.call.claims) in renewed}
        self.runners.renew([attempt.runner for attempt in kept if attempt.runner], until)
        for attempt in set(attempts) - kept:
            attempt.check_standing()

    async def _report_presence(self, lease: float) -> None:
        sql = """
            INSERT INTO workers (name, queues, slots, busy, unenforced, alive_until)
            VALUES (%(name)s, %(queues)s, %(slots)s, %(busy)s, %(unenforced)s, now() + make_interval(secs => %(lease)s))
            ON CONFLICT (name) DO UPDATE SET busy = excluded.busy, alive_until = excluded.alive_until"""
        about = {
            "name": self.name,
            "queues": self.queues,
            "slots": self._slots,
            "unenforced": self.unenforced,
        }
        await self.engine.database.fetch(sql, {**about, "busy": self._busy_slots, "lease": lease})

    async def _warm_up(self, skill: SkillVersion) -> None:
        if not self.runners.is_warm(skill):
            with suppress(LoadFailed):  # the attempt will meet this again, and record it
                (await self.runners.acquire(skill)).release()


@asynccontextmanager
async def supervising(
    settings: Settings, name: str, slots: int, queues: list[str]
) -> AsyncIterator[Supervisor]:
    async with open_engine(settings) as engine:

        async def fetch_bundle(digest: str) -> bytes:
            return await until_available(lambda: engine.catalog.bundle(digest))

        async with Runners(settings, fetch_bundle, concurrency=slots) as runners:
            supervisor = Supervisor(engine, runners, name, slots, queues)
            for gap in supervisor.unenforced:
                log.warning("sandbox_incomplete", not_enforced=gap)
            async with in_background(
                engine.catalog.follow(),
                engine.watchers.listen(CHANGES),
                supervisor.keep_leases(),
                _fail_when_broken(runners),
            ):
                yield supervisor
        with suppress(Unavailable):
            await engine.database.fetch("DELETE FROM workers WHERE name = %(name)s", {"name": name})


async def _fail_when_broken(runners: Runners) -> None:
    await runners.broken()
    raise SkillyardError("The watchdog has died, and no limit can be enforced without it.")

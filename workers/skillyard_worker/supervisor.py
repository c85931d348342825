"""Claims calls, has runners execute them, and keeps their leases."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from uuid import UUID

import structlog

from skillyard.calls.claims import Claim, Claims
from skillyard.calls.undo import unwinding
from skillyard.common.settings import MIB, Settings
from skillyard.errors import SkillyardError, Unavailable
from skillyard.manifest.version import SkillVersion
from skillyard.messaging.notifications import CHANGES
from skillyard.server.engine import Engine, in_background, open_engine
from skillyard.store import leases, lookups, transitions, values
from skillyard.store.database import Database, until_available
from skillyard.store.records import Call, Undoing
from skillyard_worker.attempt import Attempt
from skillyard_worker.health import Health
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.pool import Runners
from skillyard_worker.isolation.sandbox.policy import unenforced
from skillyard_worker.memory import MemoryBudget, Reservation
from skillyard_worker.slot import Slot

RENEWALS_A_LEASE = 5
LOOK_AGAIN_SECONDS = 0.25

log = structlog.get_logger()


class Supervisor:
    def __init__(self, engine: Engine, runners: Runners, name: str, slots: int, queues: list[str]) -> None:
        self.engine = engine
        self.runners = runners
        self.name = name
        self._queues = queues
        self.health = Health(runners)
        self.memory = MemoryBudget(engine.settings, runners)
        self.is_closing = False
        self.unenforced = unenforced(engine.settings)
        self.claims = Claims(engine, name, self._warm_up)
        self._claiming: set[UUID] = set()
        self._waiting_for_memory: set[UUID] = set()
        self._last_delivered_version: int | None = None
        self._attempts: set[Attempt] = set()
        self._slots, self._busy_slots = slots, 0
        # Celery sends no more than there are slots, except after it has reconnected.
        self._free_slots = asyncio.Semaphore(slots)

    @property
    def queues(self) -> list[str]:
        """Those whose calls can run here just now. A parent leaves its other children to other workers."""
        return [] if self.health.trouble else self._queues

    @property
    def paused_for(self) -> str | None:
        if self._waiting_for_memory and not self.health.trouble:
            return f"its memory budget of {self.memory.limit // MIB:,} MB is used up"
        return self.health.trouble

    async def deliver(self, call_id: UUID) -> None:
        """Returns when the call, and every child that it ran here, has let go of its runner."""
        async with self._free_slots:
            if (reservation := await self._make_room(call_id)) is None:
                return
            self._busy_slots += 1
            try:
                async with Slot() as slot:
                    await self._run(call_id, slot, reservation)
            finally:
                self._busy_slots -= 1

    async def run(self, child: Call, slot: Slot) -> Call | None:
        """One attempt at a child. Gives it as it then stands, or None if it could not be taken just now."""
        reservation = await self.memory.reserve(child)
        return await self._run(child.id, slot, reservation) if reservation else None

    async def _run(self, call_id: UUID, slot: Slot, reservation: Reservation) -> Call | None:
        try:
            if (claim := await self._claim(call_id)) is None:
                return None
            if not claim.call.ancestors:
                self._last_delivered_version = claim.skill.id
            attempt = Attempt(self, claim, slot, reservation)
            self.memory.resize(reservation, claim.skill.id)
            reservation.is_waiting_for_children = lambda: bool(
                attempt.runner and attempt.children.are_awaited
            )
            self._attempts.add(attempt)
            try:
                with attempt.turn:
                    call = await attempt.run()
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
        # A message does not name its skill. Going by the last one saves a query while there is room.
        if reservation := self.memory.reserve_now(self._last_delivered_version):
            return reservation
        queued = "id = %(id)s AND status = 'queued'"
        found = await until_available(lambda: lookups.where(self.engine.database, queued, {"id": call_id}))
        if call_id in self._waiting_for_memory:  # the offer came back to this worker
            await asyncio.sleep(LOOK_AGAIN_SECONDS)
            await self._pass_on(call_id)
            return None
        return await self._wait_for_memory(found[0]) if found else None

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
        chosen = "id = %(id)s AND published_at IS NOT NULL"
        with suppress(Unavailable):  # the reconciler will replace the message
            for call in await transitions.mark_published(self.engine.database, chosen, {"id": call_id}):
                self.engine.broker.publish(call)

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
            queues=self._queues,
            slots=self._slots,
            busy=self._busy_slots,
            unenforced=self.unenforced,
            leases=[*self._claiming, *(attempt.call.id for attempt in attempts)],
            paused_for=self.paused_for,
            memory_used=self.runners.memory_used,
            memory_budget=self.memory.limit,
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

        async with Runners(settings, fetch_bundle) as runners:
            supervisor = Supervisor(engine, runners, name, slots, queues)
            for gap in supervisor.unenforced:
                log.warning("sandbox_incomplete", not_enforced=gap)
            await runners.measure()
            await supervisor.health.check()
            async with in_background(
                supervisor.health.watch(),
                supervisor.memory.watch(),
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

"""Finds what should have happened and has not. Every orchestrator runs one; each step is guarded."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

import structlog

from skillyard.calls import effects
from skillyard.calls.claims import refuse_if_overtaken
from skillyard.calls.edits import editing
from skillyard.calls.policies import approval, breaker, cache, limits, windows
from skillyard.calls.undo import unwinding
from skillyard.common.periodic import failure_logged, repeat
from skillyard.errors import Code, Rejection
from skillyard.sdk.statuses import Status
from skillyard.store import leases, lookups, transitions
from skillyard.store.records import AttemptEnd, Call, Error

if TYPE_CHECKING:
    from skillyard.server.engine import Engine

BATCH = 500
# How long a message may take from its call's commit into Redis, or from Redis to its claim.
IN_TRANSIT_SECONDS = 2

log = structlog.get_logger()


class Reconciler:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._database = engine.database
        self._database_seen_at = time.monotonic()
        self._leases_trusted_at = 0.0
        self._is_busy = asyncio.Event()

    async def run(self) -> None:
        while_busy = {
            self.publish_due: 0.1,
            self.advance_undos: 0.25,
            self.expire_leases: 0.5,
            self.release_held: 1,
            self.republish_lost: 1,
        }
        always = {self.look_for_work: 0.25, self.end_overtaken: 0.5, self.tidy: 60}
        await asyncio.gather(
            *(
                repeat(step.__name__, pause, partial(self._when_busy, step))
                for step, pause in while_busy.items()
            ),
            *(repeat(step.__name__, pause, step) for step, pause in always.items()),
        )

    async def look_for_work(self) -> None:
        """While nothing is queued, running or being undone, this one query stands in for most steps."""
        [row] = await self._database.fetch("""
            SELECT EXISTS (SELECT FROM calls WHERE status IN ('queued', 'running') AND finished_at IS NULL)
                OR EXISTS (SELECT FROM calls WHERE undoing = 'under_way') AS is_busy""")
        if row["is_busy"]:
            self._is_busy.set()
        else:
            self._is_busy.clear()
            self._database_seen_at = time.monotonic()

    async def _when_busy(self, step: Callable[[], Awaitable[None]]) -> None:
        await self._is_busy.wait()
        await step()

    async def publish_due(self) -> None:
        self._publish(
            await transitions.mark_published(
                self._database, f"run_at <= now() ORDER BY run_at LIMIT {BATCH}", {}
            )
        )

    async def advance_undos(self) -> None:
        """Takes the next move for each parent whose steps are being undone, and that waits for nothing."""
        condition = f"""
            undoing = 'under_way'
            AND NOT EXISTS (SELECT FROM calls WHERE parent_id = c.id AND finished_at IS NULL) LIMIT {BATCH}"""
        for call in await lookups.where(self._database, condition):
            with failure_logged("advance_undos", call_id=str(call.id)):
                await unwinding.advance(self._engine, call)

    async def expire_leases(self) -> None:
        """After an outage no worker could renew, so all get one lease's time to come back."""
        lease = self._engine.settings.lease_seconds
        condition = f"""
            {leases.EXPIRED}
            AND pg_postmaster_start_time() < now() - make_interval(secs => %(lease)s) LIMIT {BATCH}"""
        expired = await lookups.where(self._database, condition, {"lease": lease})
        now = time.monotonic()
        if now - self._database_seen_at > max(1.5, lease / 2):
            self._leases_trusted_at = now + lease
        # Children first, so that a parent that ends with them can say what became of each.
        for call in sorted(expired, key=lambda call: -call.depth) if now >= self._leases_trusted_at else ():
            with failure_logged("expire_leases", call_id=str(call.id)):
                await self._expire_lease(call)
        self._database_seen_at = time.monotonic()

    async def end_overtaken(self) -> None:
        """Ends waiting calls whose approval has expired, whose time is up, or whose skill is disabled."""
        condition = f"""
            id IN (
                SELECT id FROM calls WHERE run_at <= now() AND status = 'awaiting_approval'
                UNION ALL SELECT id FROM calls
                WHERE status = 'queued' AND finished_at IS NULL AND least(start_by, deadline) <= now()
                UNION ALL SELECT id FROM calls
                WHERE status IN ('queued', 'awaiting_approval', 'waiting') AND finished_at IS NULL
                  AND held_outcome IS NULL
                  AND skill = ANY(ARRAY(SELECT name FROM skills WHERE disabled))
                LIMIT {BATCH})"""
        for call in await lookups.where(self._database, condition):
            with failure_logged("end_overtaken", call_id=str(call.id)):
                await self._end_if_overtaken(call)

    async def release_held(self) -> None:
        """A worker passes on its own permit. This passes on those of calls that ended without their worker."""
        sql = f"""
            SELECT DISTINCT version_id FROM calls
            WHERE status = 'queued' AND finished_at IS NULL AND held_for = '{limits.PERMIT}'"""
        for row in await self._database.fetch(sql):
            skill = await self._engine.catalog.version(row["version_id"])
            permits = skill.manifest.max_concurrency or 1
            self._publish(await limits.release_for_free_permits(self._database, skill.name, permits))

    async def republish_lost(self) -> None:
        """Lanes are first in, first out. So a queued call older than its lane's oldest message has none."""
        sql = """
            SELECT DISTINCT lane, extract(epoch FROM now())::float AS now FROM calls
            WHERE status = 'queued' AND finished_at IS NULL
              AND published_at < now() - make_interval(secs => %(transit)s)"""
        for row in await self._database.fetch(sql, {"transit": IN_TRANSIT_SECONDS}):
            oldest = await self._engine.broker.oldest_message(row["lane"])
            before = min(row["now"], oldest or row["now"]) - IN_TRANSIT_SECONDS
            chosen = f"""
                finished_at IS NULL AND lane = %(lane)s AND published_at < to_timestamp(%(before)s)
                ORDER BY published_at LIMIT {BATCH}"""
            self._publish(
                await transitions.mark_published(
                    self._database, chosen, {"lane": row["lane"], "before": before}
                )
            )

    async def tidy(self) -> None:
        await cache.drop_expired(self._database)
        await breaker.drop_abandoned(self._database)
        await windows.drop_old(self._database, self._engine.settings)
        await self._database.fetch("DELETE FROM workers WHERE alive_until < now() - interval '1 hour'")

    async def _expire_lease(self, call: Call) -> None:
        assert call.version_id
        manifest = (await self._engine.catalog.version(call.version_id)).manifest
        async with editing(self._engine, call) as edit:
            call = edit.call
            if await leases.has_expired(edit.transaction, call.id):
                log.warning("lease_expired", call_id=str(call.id), skill=call.skill, worker=call.worker)
                verdict = effects.after_fault(
                    call, effects.worker_lost(call, call.code_started), manifest.retry
                )
                await edit.conclude(verdict, AttemptEnd(Code.WORKER_LOST, runner_stopped=False))

    async def _end_if_overtaken(self, call: Call) -> None:
        async with editing(self._engine, call) as edit:
            call = edit.call
            if call.has_ended or call.status == Status.RUNNING:
                return
            if call.status == Status.AWAITING_APPROVAL and call.seconds_until(call.run_at) <= 0:
                await approval.record(edit.transaction, call, "expired")
                message = f"Nobody approved {call.skill} in time, so it did not run. Tell the user."
                await edit.stop(Error(Code.APPROVAL_EXPIRED, message))
                return
            try:
                await refuse_if_overtaken(edit.transaction, call)
            except Rejection as rejection:
                await edit.stop(Error.of(rejection))

    def _publish(self, calls: list[Call]) -> None:
        for call in sorted(calls, key=lambda call: call.id):
            self._engine.broker.publish(call)

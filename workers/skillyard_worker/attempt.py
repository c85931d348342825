"""One run of one attempt: get a runner, execute, and record what came of it."""

import asyncio
import time
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

from skillyard.calls.claims import Claim
from skillyard.common import large
from skillyard.common.scrubbing import Scrubber, Sealed
from skillyard.errors import Code
from skillyard.sdk.statuses import Status
from skillyard.store import lookups, transitions, values
from skillyard.store.database import until_available
from skillyard.store.records import Call
from skillyard_worker import results, verdicts
from skillyard_worker.children import Children
from skillyard_worker.ctx_handlers import Operations
from skillyard_worker.isolation.jobs import Job, LoadFailed, Report
from skillyard_worker.isolation.runner import Runner
from skillyard_worker.memory import Reservation
from skillyard_worker.slot import Slot

if TYPE_CHECKING:
    from skillyard_worker.supervisor import Supervisor

# Trouble that comes and goes with one call would otherwise repeat it until its deadline.
FREE_RERUNS = 5


class Attempt:
    def __init__(self, supervisor: "Supervisor", claim: Claim, slot: Slot, reservation: Reservation) -> None:
        self.supervisor = supervisor
        self.engine = supervisor.engine
        self.claim = claim
        self.call, self.skill = claim.call, claim.skill
        self.slot = slot
        self._reservation = reservation
        self.runner: Runner | None = None
        self.secrets = Scrubber()
        self.owner = values.owner_of(self.call)
        self.turn = large.Turn(self.owner, "recording")  # taken by a large result
        self.children = Children(self)
        self.operations = Operations(self)
        self._claimed_at = time.monotonic()
        self._is_interrupted = False
        self._checking: asyncio.Task[None] | None = None
        self._must_check = False
        self.ends_in = 0.0  # seconds from the claim to the timeout
        self.is_cut_by_deadline = False

    async def run(self) -> Call | None:
        self.engine.announcer.started(self.call)
        with self.engine.watchers.calling(self.call.id, self.check_standing):
            try:
                report: Report | LoadFailed = await self._execute()
            except LoadFailed as failure:
                report = failure
            finally:
                self.runner = None
                self.call.arguments = self.call.secrets = (
                    None  # or they would stay until a garbage collection
                )
                await self.children.close()
                if self._checking:
                    self._checking.cancel()
        # A result in hand is kept until it can be written.
        if isinstance(report, Report) and report.kind == "stopped" and (wait := self.children.suspension):
            log = verdicts.recordable(self, report.log)
            if suspended := await until_available(
                lambda: self.supervisor.claims.suspend(self.claim, *wait, log)
            ):
                return suspended
        trouble = await self._workers_trouble(report)
        if trouble and (queued := await self._hand_back(report, trouble)):
            return queued
        verdict, end = verdicts.judge(self, report, trouble)
        return await until_available(lambda: self.supervisor.claims.conclude(self.claim, verdict, end))

    def call_by_now(self) -> Call:
        """The call with its clock moved on from the claim, to tell how much of its time is left."""
        elapsed = timedelta(seconds=time.monotonic() - self._claimed_at)
        return replace(self.call, read_at=self.call.read_at + elapsed)

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self.runner:
            self.runner.stop()

    def renew(self, until: float) -> None:
        """A lease that has run out stays so: the call may be on its way to another worker."""
        if time.monotonic() < self.claim.lease_until < until:
            self.claim.lease_until = until
            if self.runner:
                self.runner.renew(until)

    def check_standing(self) -> None:
        """Look at whether the call is still ours, because of a notice or a lease that was not renewed."""
        self._must_check = True
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._stop_if_lost())

    async def _stop_if_lost(self) -> None:
        while self._must_check:
            self._must_check = False
            [now] = await until_available(
                lambda: lookups.where(self.engine.database, "id = %(id)s", {"id": self.call.id})
            )
            is_mine = now.claims == self.call.claims
            # Nobody will run a `once` call again, so its late result is the best that can be had.
            is_given_up = (
                now.status == Status.OUTCOME_UNKNOWN and now.error and now.error.code == Code.WORKER_LOST
            )
            if not (is_mine and (now.status == Status.RUNNING or (is_given_up and now.effects == "once"))):
                self.interrupt()

    async def _workers_trouble(self, report: Report | LoadFailed) -> str | None:
        if self._is_interrupted:
            return None
        is_killed = isinstance(report, Report) and report.kind == "crashed" and "SIGKILL" in report.message
        if is_killed and self.supervisor.memory.is_overdrawn:
            return "it ran out of memory"  # and the kernel chose this runner
        return await self.supervisor.health.cause_of(report, self._reservation.runner, self._claimed_at)

    async def _hand_back(self, report: Report | LoadFailed, trouble: str) -> Call | None:
        """Queue the call again with no attempt spent, unless that could repeat an effect."""
        call, started = self.call, verdicts.has_started(report)
        reruns = call.claims - call.attempts
        if (started and call.effects == "once") or (
            reruns >= FREE_RERUNS and not self.supervisor.health.trouble
        ):
            return None
        note = f"{report.log}{report.traceback or ''}skillyard: to be run again, because {trouble}.\n"
        log, delay = verdicts.recordable(self, note), 0.05 * 2 ** min(reruns, FREE_RERUNS + 1)
        return await until_available(
            lambda: self.supervisor.claims.hand_back(self.claim, started, log, delay)
        )

    async def _execute(self) -> Report:
        call, runners = self.call, self.supervisor.runners
        assert call.arguments
        sealed = Sealed.parse(call.secrets) if call.secrets else Sealed(call.arguments, [])
        secrets = runners.secrets(self.skill)
        self.secrets = Scrubber([*sealed.values, *filter(None, secrets.values())])
        is_slow_to_start = not runners.is_warm(self.skill) or call.claims > 1
        if is_slow_to_start and not await self._mark_started(False):
            return Report("stopped", started=False)
        await self.children.load_record()
        runner = await runners.acquire(self.skill)
        self.supervisor.memory.assign(self._reservation, runner, self.skill.id)
        # The claim says by when the code will have stopped, which holds only if it starts promptly.
        is_late = time.monotonic() - self._claimed_at > self.engine.settings.lease_seconds / 10
        if ((is_slow_to_start or is_late) and not await self._mark_started(True)) or self._is_interrupted:
            runner.release()
            return Report("stopped", started=False)
        self.runner = runner
        report = await runner.run(self._job(sealed.arguments, secrets), self.operations.answer, self.turn)
        return await results.checked(report, self.skill, self.secrets, self.owner)

    async def _mark_started(self, started: bool) -> bool:
        lease = self.engine.settings.lease_seconds

        async def mark() -> bool:
            self.claim.lease_until = time.monotonic() + lease
            return await transitions.mark_code_started(self.engine.database, self.call, started, lease)

        return await until_available(mark)

    def _job(self, arguments: str, secrets: dict[str, str]) -> Job:
        call, elapsed = self.call, time.monotonic() - self._claimed_at
        own_end = elapsed + self.skill.manifest.execute.timeout_seconds
        self.ends_in = min(own_end, call.seconds_until(call.deadline))
        self.is_cut_by_deadline = self.ends_in < own_end
        timeout = max(self.ends_in - elapsed, 0.001)
        return Job(
            call_id=str(call.id),
            request_id=str(call.request_id),
            session_id=str(call.session_id) if call.session_id else None,
            user_id=call.user_id,
            idempotency_key=str(call.resend_of or call.id),
            attempt=call.attempts,
            deadline=time.time() + timeout,
            arguments=arguments,
            secrets=secrets,
            timeout=timeout,
            lease_until=self.claim.lease_until,
            rerunnable=call.effects != "once",
        )

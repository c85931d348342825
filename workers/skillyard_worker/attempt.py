"""One run of one attempt: get a runner, execute, and record what came of it."""

import asyncio
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import structlog

from skillyard.auth.keys import Key, Keys
from skillyard.auth.tokens import Connection, UserTokens
from skillyard.calls import permissions
from skillyard.calls.admission import Admission, Parent
from skillyard.calls.lifecycle import Claim, Lifecycle
from skillyard.calls.policies.spending import Account
from skillyard.calls.requests import Request, Requests
from skillyard.calls.submissions import Digests
from skillyard.common import large, traces
from skillyard.common.encryption import Cipher, Sealed, Undecryptable
from skillyard.common.scrubbing import Scrubber
from skillyard.common.settings import Settings
from skillyard.errors import Code, Forbidden
from skillyard.messaging.notifications import Notifications
from skillyard.sdk.statuses import Status
from skillyard.store import connections, lookups, retries, transitions
from skillyard.store.database import Database, until_available
from skillyard.store.journal import Journal
from skillyard.store.records import Call, Outcome
from skillyard_worker import ctx_handlers, scheduling, sub_agents, waiting
from skillyard_worker.children import ChildFacts, Children
from skillyard_worker.early_result import EarlyResult
from skillyard_worker.files import FileRequests, Patient, StoredCallFiles
from skillyard_worker.functions import FunctionRequests
from skillyard_worker.health import Health
from skillyard_worker.hosting import Hosting
from skillyard_worker.inheritance import Inheritance
from skillyard_worker.isolation.jobs import Job, LoadFailed, MissingSecret, Report
from skillyard_worker.isolation.pool import RunnerPool
from skillyard_worker.isolation.refusals import explain_noexec
from skillyard_worker.isolation.runner import Runner
from skillyard_worker.memory import MemoryBudget, Reservation
from skillyard_worker.output import ChunkWriter, Emits
from skillyard_worker.prefetch import Prefetch
from skillyard_worker.replay import Replay
from skillyard_worker.slot import OnSuccess, Slot
from skillyard_worker.spans import OwnSpans
from skillyard_worker.suspension import Suspension
from skillyard_worker.verdicts import Judge, has_started

# How often in a row a call runs again with no attempt spent, in case the call itself is the cause.
FREE_RERUNS = 5
# A timeout is blamed on short waits only if they took at least this share of it.
WAITS_SHARE = 0.1
# A load that is quicker than this counts as part of the call, as a fork does, which saves two statements.
QUICK_LOAD_SECONDS = 0.05
# A child that cannot start is rejected this long before its parent's timeout, so that the parent hears of it.
REJECT_MARGIN_SECONDS = 0.25
MISLED = "a child whose result it was given ended otherwise on record"

logger = structlog.get_logger()


@dataclass(eq=False)
class Attempt:
    claim: Claim
    slot: Slot
    reservation: Reservation
    settings: Settings
    database: Database
    digests: Digests
    cipher: Cipher
    keys: Keys
    tokens: UserTokens
    requests: Requests
    admission: Admission
    lifecycle: Lifecycle
    notifications: Notifications
    runners: RunnerPool
    memory: MemoryBudget
    health: Health
    hosting: Hosting

    def __post_init__(self) -> None:
        self.call, self.skill = self.claim.call, self.claim.skill
        self._suspension = Suspension(self.call, self.interrupt, self._put_off_timeout)
        self._facts = ChildFacts()
        self._early = EarlyResult(self.slot, self.database, self._suspension, self.interrupt)
        self.reservation.is_waiting_for_children = lambda: bool(self._runner and self._suspension.waits)
        self._runner: Runner | None = None
        self._made_handlers: dict[str, ctx_handlers.Handler] = {}
        self._children: Children | None = None
        self._inheritance: Inheritance | None = None
        self._files: FileRequests | None = None
        self._output: ChunkWriter | None = None
        self._request: Request | None = None
        self._secrets = Scrubber()
        self._connections: dict[str, Connection] | None = {}  # None if one has lapsed since the claim
        self._tokens: dict[str, str] = {}
        self._claimed_at = time.monotonic()
        self._checking: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None
        self._is_interrupted = self._must_check = self._is_cut_by_deadline = False
        self._ends_in = 0.0  # seconds from the claim to the timeout

    async def run(self, on_success: OnSuccess | None = None) -> Call | None:
        if self.skill.unsupported:
            return await self._leave_to_a_newer_worker()
        # A large result takes this turn, and keeps it until it is written.
        with large.Turn(self.call.owner, "recording") as turn:
            with self.notifications.calling(self.call.id, self.check_still_claimed):
                try:
                    report: Report | LoadFailed = await self._execute(turn)
                except LoadFailed as failure:
                    report = failure
                finally:
                    self._runner = None
                    # These may be large, and would otherwise stay until a garbage collection.
                    self.call.arguments = self.call.secrets = None
                    if self._files:
                        self._files.close()
                    if self._children:
                        await self._children.close()
                    if self._checking:
                        self._checking.cancel()
            if self._output:
                await self._output.flush()
            if self._reporting:
                await asyncio.wait([self._reporting])
            if self.runners.workspace.is_noexec:
                report = explain_noexec(report)
            return await self._record(report, on_success)

    async def _keep_progress(self, progress: str) -> None:
        """The runner's end does not cancel the write, so a report just before it is still seen."""

        async def write(before: asyncio.Task[None] | None) -> None:
            if before and not before.done():
                await asyncio.wait([before])
            if await self._early.holds():
                await transitions.report_progress(self.database, self.call, progress)

        self._reporting = asyncio.create_task(write(self._reporting))
        await asyncio.shield(self._reporting)

    async def _leave_to_a_newer_worker(self) -> Call | None:
        if self.call.claims == 1:
            logger.warning("skill_too_new", skill=self.skill.name, uses=self.skill.unsupported)
        return await until_available(lambda: self.lifecycle.hand_back(self.claim, False, "", 0.5))

    async def _execute(self, turn: large.Turn) -> Report:
        call, skill = self.call, self.skill
        try:
            sealed, context = (
                Sealed.open(self.cipher, call.secrets, call.arguments),
                self.cipher.context(call.context),
            )
        except Undecryptable as error:
            raise MissingSecret(str(error)) from None
        secrets = self.runners.secrets(skill)
        self._secrets = Scrubber([*sealed.values, *filter(None, secrets.values())])
        is_slow_to_start = call.claims > 1
        if is_slow_to_start and not await self._mark_started(False):
            return Report("stopped", started=False)
        prefetched = None
        if call.claims > 1:
            digest_key = self.digests.signature("replay", call.id.hex)
            prefetched = digest_key, await self._prefetch.read(skill.manifest.has_children)
        if call.retry_of and skill.manifest.has_children:
            earlier = await until_available(lambda: retries.earlier_children(self.database, call))
            own = await until_available(lambda: lookups.children(self.database, call))
            self._inheritance = Inheritance(earlier, own)
        if is_slow_to_start or self.runners.is_warm(skill, secrets):
            runner = await self.runners.acquire(skill, secrets)
        else:
            runner, is_slow_to_start = await self._load(secrets)
        self.memory.assign(self.reservation, runner, skill.id)
        if call.connects and not await self._read_tokens():
            runner.release()
            return Report("stopped", started=False)
        # The claim says by when the code will have stopped, which holds only if it starts promptly.
        is_late = time.monotonic() - self._claimed_at > self.settings.lease_seconds / 10
        if ((is_slow_to_start or is_late) and not await self._mark_started(True)) or self._is_interrupted:
            runner.release()
            return Report("stopped", started=False)
        self._runner, job = runner, self._job(sealed.arguments, secrets, context, prefetched)
        return await runner.run(job, partial(self._answer, secrets), turn)

    @cached_property
    def _prefetch(self) -> Prefetch:
        replay = Replay([], self.skill.manifest.execute.runtime == "workflow")
        return Prefetch(self.database, self.call, replay)

    async def _answer(self, secrets: dict[str, str], request: ctx_handlers.Message) -> ctx_handlers.Message:
        with (
            nullcontext()
            if request.get("op") in ("call", "run", "wait", "progress")
            else self._suspension.busy()
        ):
            await self._early.hold_back(request.get("op"))
            self._prefetch.count_used(request.pop("replay_used", None))
            if request.get("op") == "used":
                return {"value": None}
            # Most skills use no `ctx`, and never need these.
            self._made_handlers = self._made_handlers or self._with_emit(self._handlers(secrets))
            return await ctx_handlers.answer(self._made_handlers, request)

    async def _load(self, secrets: dict[str, str]) -> tuple[Runner, bool]:
        """A runner, and whether it took so long that the call was recorded meanwhile as not started."""
        loaded = asyncio.Event()

        async def mark_if_slow() -> bool:
            with suppress(TimeoutError):
                await asyncio.wait_for(loaded.wait(), QUICK_LOAD_SECONDS)
                return False
            await self._mark_started(False)
            return True

        marking = asyncio.create_task(mark_if_slow())
        runner = None
        try:
            try:
                runner = await self.runners.acquire(self.skill, secrets)
            except LoadFailed:
                loaded.set()
                if not await marking:
                    await self._mark_started(False)
                raise
            loaded.set()
            return runner, await marking
        except BaseException:
            marking.cancel()
            if runner:
                runner.release()
            raise

    async def _read_tokens(self) -> bool:
        """Only once the runner is ready, since a token may expire or be disconnected while a skill loads."""
        user, execute = self.call.user, self.skill.manifest.execute
        found = await until_available(lambda: self.tokens.find(self.database, user, execute))
        self._tokens = {name: one.access_token for name, one in found.items() if one.access_token}
        self._secrets.add(self._tokens.values())
        self._connections = found if len(self._tokens) == len(execute.connections) else None
        return self._connections is not None

    def _handlers(self, secrets: dict[str, str]) -> dict[str, ctx_handlers.Handler]:
        call, skill, database = self.call, self.skill, self.database
        start_by = call.start_by
        if call.effects == "once":
            own = call.read_at + timedelta(
                seconds=self._ends_in - min(REJECT_MARGIN_SECONDS, self._ends_in / 10)
            )
            start_by = min(own, start_by or own)
        self._children = Children(
            parent=Parent(call, skill, self._secrets, start_by),
            replay=self._prefetch.replay,
            prefetch=self._prefetch,
            inheritance=self._inheritance,
            slot=self.slot,
            suspension=self._suspension,
            facts=self._facts,
            early=self._early,
            admission=self.admission,
            database=database,
            notifications=self.notifications,
            width=asyncio.Semaphore(self.settings.gather_width),
            key_and_request=self._key_and_request,
            stop_runner=self.interrupt,
        )
        journal = Journal(database, call)
        steps = ctx_handlers.Steps(
            self.settings, self.digests, journal, self._secrets, call.owner, self._prefetch.steps
        )
        waits = waiting.StoredWaits(
            call, database, self.digests, journal, steps, self._suspension, self.notifications
        )
        no_waits = waiting.refusal(call.skill, call.effects, bool(call.start_by), bool(call.undoes))
        later = scheduling.LaterCalls(call, skill, self.admission, self._key_and_request)
        charges = ctx_handlers.Charges(self.digests, Account(database, call), self._facts.refusals)
        progress = partial(ctx_handlers.report_progress, self._secrets, self._keep_progress)
        stored = StoredCallFiles(self.settings, Patient(database), self.digests, call)
        self._files = FileRequests(stored, self._secrets, skill.manifest.execute.scratch_mb)
        functions = FunctionRequests(
            self.admission.catalog, self._key_and_request, self._prefetch.found_children, bool(call.retry_of)
        )
        if skill.manifest.execute.runtime == "mcp":
            ends_at = self._claimed_at + self._ends_in
            return {
                "mcp": partial(self.hosting.call, call, skill, secrets, self._tokens, ends_at, progress),
                **self._files.handlers(),
            }
        toolbox = sub_agents.StoredToolbox(
            self.settings, database, self.admission.catalog, skill, self._key_and_request
        )
        run_tools = partial(self._children.call, is_step_running=lambda: bool(steps.running))
        return {
            **sub_agents.SubAgent(self.settings, steps, toolbox, run_tools).handlers(),
            "call": partial(ctx_handlers.call_children, self.settings, self._children.call, self._early.read),
            "step": steps.recall,
            "record_step": steps.record,
            "abandon_step": steps.abandon,
            **waiting.WaitRequests(waits, steps, no_waits, self._facts.refusals).handlers(),
            "schedule": partial(scheduling.schedule, steps, later.submit, self._facts.refusals),
            "memory": steps.use_memory,
            "spend": charges.spend,
            "settle": charges.settle,
            "require": partial(ctx_handlers.require, skill.manifest, self._is_granted),
            "progress": progress,
            **self._files.handlers(),
            **functions.handlers(skill),
            "scrub": partial(ctx_handlers.scrub, self._secrets, set()),
            "span": OwnSpans(self.admission.tracer, call, self._secrets).export,
        }

    def _with_emit(self, handlers: dict[str, ctx_handlers.Handler]) -> dict[str, ctx_handlers.Handler]:
        self._output = ChunkWriter(self.database, self.call)
        emits = Emits(self._secrets, self.call.owner, self._output.add)
        return self._output.before(handlers) | {"emit": emits.emit}

    async def _record(self, report: Report | LoadFailed, on_success: OnSuccess | None) -> Call | None:
        """A result in hand is kept until Postgres can take it."""
        is_misled = not await self._early.holds()
        judge, waits = self._judge(), [] if is_misled else self._suspension.suspended_for
        if isinstance(report, Report) and report.kind == "stopped" and waits and not self._facts.mismatch:
            log = judge.recordable(report.log)
            if suspended := await until_available(lambda: self.lifecycle.suspend(self.claim, waits, log)):
                await self._prefetch.save_keys()
                return suspended
        if isinstance(report, Report) and (queued := await self._rerun_without_waits(report)):
            return queued
        if self._connections is None:  # The next claim renews the token, or asks the user.
            if queued := await until_available(lambda: self.lifecycle.hand_back(self.claim, False, "", 0)):
                return queued
        elif isinstance(report, Report) and report.kind == "token_refused":
            named = self._connections.get(report.provider or "")
            for one in [named] if named else self._connections.values():
                await until_available(partial(connections.refused, self.database, one.row))
        if self.call.cost and not (isinstance(report, Report) and report.started):
            await self._mark_started(False)  # or the call would pay for a run that never began
        trouble = MISLED if is_misled else await self._workers_trouble(report)
        if trouble and (queued := await self._hand_back(report, trouble)):
            return queued
        verdict, end = judge.verdict(report, trouble)
        # A policy's part in the end, such as closing a breaker, may bear on the parent's next call.
        if on_success and isinstance(verdict, Outcome) and not (verdict.error or self.claim.has_policies):
            ended = {"result": verdict.result, "stale": verdict.stale, "finished_at": judge.call.read_at}
            succeeded = self.call.replace(status=Status.SUCCEEDED, **ended)
            asyncio.get_running_loop().call_soon(on_success, succeeded)  # Postgres gets its work first.
        return await until_available(lambda: self.lifecycle.conclude(self.claim, verdict, end))

    def _judge(self) -> Judge:
        now = self.call.read_at + timedelta(seconds=time.monotonic() - self._claimed_at)
        return Judge(
            self.call.replace(read_at=now),
            self.skill.manifest.retry,
            self._secrets,
            self._facts,
            self._is_cut_by_deadline,
        )

    async def _key_and_request(self) -> tuple[Key, Request]:
        self._request = self._request or await until_available(
            lambda: self.requests.get(self.call.request_id)
        )
        if key := await until_available(lambda: self.keys.unless_revoked(self.call.key_id)):
            return key, self._request
        raise Forbidden("The API key that made this call has been revoked.")

    async def _is_granted(self, action: str) -> bool:
        return not permissions.missing_actions([action], *await self._key_and_request())

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self._runner:
            self._runner.stop()

    def _put_off_timeout(self, seconds: float) -> None:
        if self._runner and not self._is_cut_by_deadline:
            self._runner.put_off_timeout(seconds)

    def renew(self, until: float) -> None:
        """A lease that has run out stays so: the call may be on its way to another worker."""
        if time.monotonic() < self.claim.lease_until < until:
            self.claim.lease_until = until
            if self._runner:
                self._runner.renew(until)

    def check_still_claimed(self) -> None:
        """Look at whether the call is still ours, because of a notification or a lease that was not renewed."""
        self._must_check = True
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._stop_if_lost())

    async def _stop_if_lost(self) -> None:
        while self._must_check:
            self._must_check = False
            now = await until_available(lambda: lookups.brief(self.database, self.call.id))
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
        is_refusal = isinstance(report, Report) and report.is_refusal
        if is_refusal and self.skill.manifest.execute.runtime not in ("command", "mcp"):
            return None
        is_killed = isinstance(report, Report) and report.kind == "crashed" and "SIGKILL" in report.message
        if is_killed and self.memory.is_overdrawn:
            return "it ran out of memory"  # and the kernel chose this runner
        return await self.health.cause_of(report, self.reservation.runner, self._claimed_at)

    async def _hand_back(self, report: Report | LoadFailed, trouble: str) -> Call | None:
        """Queue the call again with no attempt spent, unless that could repeat an effect."""
        call, acted = self.call, has_started(report)
        # A tool that refused has done nothing, but it was asked, and the record must say so.
        ran, reruns = isinstance(report, Report) and report.started, call.hand_backs
        if (acted and call.effects == "once") or (reruns >= FREE_RERUNS and not self.health.trouble):
            return None
        note = f"{report.log}{report.traceback or ''}skillyard: to be run again, because {trouble}.\n"
        log, delay = self._judge().recordable(note), 0.05 * 2 ** min(reruns, FREE_RERUNS + 1)
        return await until_available(
            lambda: self.lifecycle.hand_back(self.claim, ran, log, delay, refused=not acted)
        )

    async def _rerun_without_waits(self, report: Report) -> Call | None:
        """Runs a call again if short waits helped to time it out. The next run finds them on record.

        Stopping the clock during a wait would let the code outlive `stops_by`, on which undos and erasures rely.
        """
        if report.kind != "timeout" or self._is_cut_by_deadline or self._facts.mismatch:
            return None
        if self.call.hand_backs >= FREE_RERUNS:  # A loop that polls has new waits in every run.
            return None
        if self._suspension.seconds_sat_out < WAITS_SHARE * self.skill.manifest.execute.timeout_seconds:
            return None
        note = f"{report.log}skillyard: to be run again, because short waits used up its timeout.\n"
        log = self._judge().recordable(note)
        return await until_available(lambda: self.lifecycle.hand_back(self.claim, True, log, 0, Code.TIMEOUT))

    async def _mark_started(self, started: bool) -> bool:
        lease = self.settings.lease_seconds

        async def mark() -> bool:
            self.claim.lease_until = time.monotonic() + lease
            return await transitions.mark_code_started(self.database, self.call, started, lease)

        return await until_available(mark)

    def _job(
        self,
        arguments: str,
        secrets: dict[str, str],
        context: dict[str, Any],
        prefetched: tuple[str, str] | None,
    ) -> Job:
        call, elapsed = self.call, time.monotonic() - self._claimed_at
        own_end = elapsed + self.skill.manifest.execute.timeout_seconds
        self._ends_in = min(own_end, call.seconds_until(call.deadline))
        self._is_cut_by_deadline = self._ends_in < own_end
        timeout = max(self._ends_in - elapsed, 0.001)
        return Job(
            call_id=str(call.id),
            request_id=str(call.request_id),
            session_id=str(call.session_id) if call.session_id else None,
            tenant_id=call.tenant_id,
            user_id=call.user_id,
            context=context,
            trace_headers=traces.as_headers(traces.under(call.traceparent, call.id)),
            idempotency_key=str(call.resend_of or call.id),
            attempt=call.attempts,
            deadline=time.time() + timeout,
            arguments=arguments,
            secrets=secrets,
            tokens=self._tokens,
            scrubber=self._secrets,
            timeout=timeout,
            lease_until=self.claim.lease_until,
            rerunnable=call.effects != "once",
            prefetched=prefetched,
        )

"""A worker's hold on a call, from taking it to giving it back."""

import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from uuid import UUID

from skillyard.calls import effects
from skillyard.calls.edits import Edit, announce_end, editing
from skillyard.calls.effects import TryAgain
from skillyard.calls.policies import approval, breaker, limits, twins
from skillyard.common.scrubbing import Sealed
from skillyard.errors import Code, Rejection
from skillyard.manifest.model import Approval
from skillyard.manifest.version import SkillVersion
from skillyard.sdk.statuses import Status
from skillyard.store import lookups, transitions
from skillyard.store.database import Queries, until_available
from skillyard.store.records import AttemptEnd, Call, Error, Outcome

if TYPE_CHECKING:
    from skillyard.server.engine import Engine


@dataclass(slots=True)
class Claim:
    call: Call
    skill: SkillVersion
    lease_until: float  # on this process's monotonic clock, and never later than the database's
    has_policies: bool  # a breaker or a limit took part in the claim


class Claims:
    def __init__(
        self, engine: "Engine", worker: str, warm_up: Callable[[SkillVersion], Awaitable[None]]
    ) -> None:
        self._engine = engine
        self._worker = worker
        self._warm_up = warm_up
        self._lease = engine.settings.lease_seconds

    async def take(self, call_id: UUID) -> Claim | None:
        """None if the call is not there to take: it is taken, not due, held back, or has just been refused."""
        began = time.monotonic()
        if call := await transitions.claim(self._engine.pipeline, call_id, self._worker, self._lease):
            return Claim(call, await self._skill_of(call), began + self._lease, has_policies=False)
        found = await lookups.where(
            self._engine.database, "id = %(id)s AND status = 'queued'", {"id": call_id}
        )
        return await self._take_under_policies(found[0]) if found else None

    async def conclude(self, claim: Claim, verdict: Outcome | TryAgain, attempt: AttemptEnd) -> Call:
        """Record the attempt's end, and give the call as it then stands. Safe to repeat."""
        call = claim.call
        if isinstance(verdict, Outcome):
            verdict = effects.with_earlier_doubt(call, verdict)
        is_plain = not (claim.has_policies or call.cache_key or call.resend_of)
        if (
            is_plain
            and isinstance(verdict, Outcome)
            and (ended := await self._succeed(call, verdict, attempt))
        ):
            return ended
        async with editing(self._engine, call) as edit:
            if edit.call.claims == call.claims and edit.call.status == Status.RUNNING:
                latest = await edit.conclude(verdict, attempt)
            else:
                latest = await self._report_late(edit, call, verdict, attempt)
        await self._return_permit(claim)
        return latest

    async def suspend(self, claim: Claim, awaited: list[UUID], needed: int, log: str) -> Call | None:
        async with self._engine.database.transaction() as transaction:
            call = await transitions.suspend(transaction, claim.call, awaited, needed, log)
        if call and call.status == Status.QUEUED:
            self._engine.broker.publish(call)
        await self._return_permit(claim)
        return call

    async def hand_back(self, claim: Claim, started: bool, log: str, delay: float) -> Call | None:
        if call := await transitions.hand_back(self._engine.database, claim.call, started, log, delay):
            self._engine.announcer.will_retry(call, Code.WORKER_LOST, delay)
            await self._return_permit(claim)
        return call

    async def _succeed(self, call: Call, outcome: Outcome, attempt: AttemptEnd) -> Call | None:
        """Most calls succeed with no policy to tell, and one statement does it all."""
        engine = self._engine
        # A child whose parent waits here wakes no other process. Anyone else who watches it polls.
        notify = not engine.watchers.is_watched(call.id)
        if outcome.error or not (
            ended := await transitions.end(engine.pipeline, call, outcome, attempt, notify=notify)
        ):
            return None
        engine.watchers.wake(call.id)
        announce_end(engine, ended)
        return ended.call

    async def _take_under_policies(self, call: Call) -> Claim | None:
        skill = await self._skill_of(call)
        guard = await self._later_guard(call, skill)  # before any lock, since a condition may be slow
        if skill.manifest.rate_limit and call.is_due:
            await self._warm_up(skill)  # or a slow load would push this start into the next window
        began = time.monotonic()
        async with editing(self._engine, call) as edit:
            if edit.call.status != Status.QUEUED:
                return None
            try:
                if not await self._may_start(edit, skill, guard):
                    return None
            except Rejection as rejection:
                await edit.stop(Error.of(rejection))
                return None
            taken = await transitions.claim(
                edit.transaction, call.id, self._worker, self._lease, policies_agree=True
            )
        return Claim(taken, skill, began + self._lease, has_policies=True) if taken else None

    async def _later_guard(self, call: Call, skill: SkillVersion) -> Approval | Rejection | None:
        """What the live version's `approval` or `exposure` now asks of a call of another version."""
        engine, catalog = self._engine, self._engine.catalog
        sql = f"SELECT arguments, secrets FROM calls c WHERE id = %(id)s AND {approval.GUARDED_BY_LIVE}"
        if (row := await engine.database.fetch_one(sql, {"id": call.id})) is None:
            return None
        await catalog.refresh()
        live = await catalog.guarding(skill)
        if live and live.manifest.exposure == "internal" and not call.ancestors:
            return Rejection(Code.UNKNOWN_SKILL, f"There is no longer a skill named {call.skill!r}.")
        arguments = json.loads(Sealed.parse(row["secrets"]).arguments if row["secrets"] else row["arguments"])
        seconds = engine.settings.condition_timeout_seconds
        try:
            return await approval.needed(catalog, engine.database, call, skill, arguments, seconds)
        except Rejection as rejection:
            return rejection

    async def _may_start(self, edit: Edit, skill: SkillVersion, guard: Approval | Rejection | None) -> bool:
        call = edit.call
        await refuse_if_overtaken(edit.transaction, call)
        if isinstance(guard, Rejection):
            raise guard
        if guard and not await approval.was_asked(edit.transaction, call):
            await limits.give_up_turn(edit.transaction, call)
            waiting = await transitions.await_approval(edit.transaction, call, guard.expires_seconds)
            await approval.ask(edit.transaction, waiting)
            return False
        if not call.is_due:
            return False
        if skill.manifest.breaker and call.attempts == 0:
            await breaker.pass_through(edit.transaction, call)
        if call.limited and await limits.hold_back(edit.transaction, call, skill.manifest):
            return False
        # After the limits, so that the twin whose permit this call takes is seen as it ended.
        if (first := await twins.check(edit.transaction, call)) and first != call.resend_of:
            await transitions.mark_resend(edit.transaction, call, first)
        return True

    async def _report_late(
        self, edit: Edit, mine: Call, verdict: Outcome | TryAgain, attempt: AttemptEnd
    ) -> Call:
        """Someone else ended this attempt. If they could not know its outcome and we do, ours stands."""
        call = edit.call
        await transitions.report_late(edit.transaction, mine, attempt)
        if (
            call.claims == mine.claims
            and call.status == Status.OUTCOME_UNKNOWN
            and call.error
            and call.stops_by
            and not call.undoing  # or a late success would stand on steps that have been undone
        ):
            if isinstance(verdict, Outcome) and verdict.status != Status.OUTCOME_UNKNOWN:
                return await edit.settle(verdict)
            if isinstance(verdict, TryAgain) and not verdict.cut_off and call.effects == "once":
                error = Error(
                    call.error.code, f"{call.skill} was interrupted, and did not take effect.", True
                )
                return await edit.settle(Outcome(Status.FAILED, error=error))
        return await lookups.get(edit.transaction, call.id)

    async def _return_permit(self, claim: Claim) -> None:
        if permits := claim.skill.manifest.max_concurrency:
            for call in await limits.release_for_free_permits(
                self._engine.database, claim.call.skill, permits
            ):
                self._engine.broker.publish(call)

    async def _skill_of(self, call: Call) -> SkillVersion:
        version_id = call.version_id
        assert version_id
        return await until_available(lambda: self._engine.catalog.version(version_id))


async def refuse_if_overtaken(queries: Queries, call: Call) -> None:
    """Admission may be long past. Raise if something has happened since that forbids the call."""
    sql = """
        SELECT EXISTS (SELECT FROM skills WHERE name = %(skill)s AND disabled) AS disabled,
               NOT EXISTS (SELECT FROM api_keys WHERE id = %(key_id)s AND revoked_at IS NULL) AS revoked"""
    [row] = await queries.fetch(sql, {"skill": call.skill, "key_id": call.key_id})
    if row["disabled"]:
        raise Rejection(
            Code.SKILL_DISABLED, f"{call.skill} has been disabled by an operator. Do not call it again."
        )
    if row["revoked"]:
        raise Rejection(Code.FORBIDDEN, "The API key that made this call has been revoked.")
    if call.status != Status.QUEUED or call.seconds_until(call.last_start) > 0:
        return
    if call.held_for:
        raise limits.no_turn_in_time(call)
    if call.last_start != call.deadline:
        message = f"No worker could start {call.skill} before its caller's timeout."
        raise Rejection(Code.OVERLOADED, message, retryable=True)
    raise Rejection(
        Code.DEADLINE_EXCEEDED, f"The deadline passed while {call.skill} was waiting to run.", retryable=True
    )

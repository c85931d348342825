"""How a call ends, is retried or is suspended, with all that follows for its children, its parent and its policies."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from skillyard.calls import effects
from skillyard.calls.effects import TryAgain
from skillyard.calls.policies.base import Policy
from skillyard.calls.waits import Wait, suspend
from skillyard.common.periodic import failure_logged
from skillyard.errors import Code, NotFound
from skillyard.manifest.version import SkillVersion
from skillyard.messaging.broker import Broker
from skillyard.messaging.events import Events
from skillyard.messaging.notifications import Notifications
from skillyard.registry.catalog import Catalog
from skillyard.sdk.statuses import Status
from skillyard.store import lookups, open_waits, overdue, repeats, transitions, undos, waits
from skillyard.store.database import Database, Queries, Transaction
from skillyard.store.records import AttemptEnd, Call, Error, Outcome, Undoing

WOKEN_AT_ONCE = 25  # while the request that signalled them waits for its reply


@dataclass(slots=True)
class Claim:
    """A worker's hold on a running call."""

    call: Call
    skill: SkillVersion
    lease_until: float  # on this process's monotonic clock, and never later than the database's
    has_policies: bool  # some policy must hear of its end


@dataclass
class Lifecycle:
    database: Database
    pipeline: Queries
    catalog: Catalog
    broker: Broker
    events: Events
    notifications: Notifications
    policies: Sequence[Policy]

    async def conclude(self, claim: Claim, verdict: Outcome | TryAgain, attempt: AttemptEnd) -> Call:
        """Record the attempt's end, and give the call as it then stands. Safe to repeat."""
        call = claim.call
        if isinstance(verdict, Outcome):
            verdict = effects.with_earlier_doubt(call, verdict)
            is_plain = not (verdict.error or claim.has_policies or call.resend_of)
            if is_plain and (ended := await self._succeed(call, verdict, attempt)):
                return ended
        async with self.lock(call) as locked:
            if locked.call.claims == call.claims and locked.call.status == Status.RUNNING:
                latest = await locked.conclude(verdict, attempt)
            else:
                latest = await locked.report_late(call, verdict, attempt)
        await self._after_attempt(claim)
        return latest

    async def suspend(self, claim: Claim, awaited: list[Wait], log: str) -> Call | None:
        async with self.database.transaction() as transaction:
            call = await suspend(transaction, claim.call, awaited, log)
        if call and call.status == Status.QUEUED:
            self.broker.enqueue(call)
        await self._after_attempt(claim)
        return call

    async def wake_due(self, topic: str | None = None) -> None:
        """Queues the calls whose wait is over. Whoever signals a topic wakes a few, and the reconciler the rest."""
        for call in await waits.due(self.database, topic, WOKEN_AT_ONCE if topic else overdue.BATCH):
            with failure_logged("wake_due", call_id=str(call.id)):
                async with self.lock(call) as locked:
                    await locked.end_wait()

    async def hand_back(
        self,
        claim: Claim,
        started: bool,
        log: str,
        delay: float,
        cause: Code = Code.WORKER_LOST,
        *,
        refused: bool = False,
    ) -> Call | None:
        """Queue the call again with no attempt spent, as when the worker is in trouble."""
        if call := await transitions.hand_back(
            self.database, claim.call, started, log, delay, refused=refused
        ):
            self.events.will_retry(call, cause, delay)
            await self._after_attempt(claim)
        return call

    @asynccontextmanager
    async def lock(self, call: Call) -> AsyncIterator["LockedCall"]:
        async with self.database.transaction() as transaction:
            line = await transitions.lock(transaction, [*call.ancestors, call.id])
            if not line or line[-1].id != call.id:
                raise NotFound(f"There is no call {call.id}: it has been pruned or erased.")
            yield (locked := LockedCall(self, transaction, line))
        for announce in locked.afterwards:
            announce()

    def announce_end(self, ended: transitions.Ended) -> None:
        call = ended.call
        self.events.ended(call)
        if ended.parent_lane and call.parent_id and call.finished_at:
            self.broker.enqueue_id(call.parent_id, ended.parent_lane, call.finished_at)

    async def _succeed(self, call: Call, outcome: Outcome, attempt: AttemptEnd) -> Call | None:
        """In one statement. None if there is more to see to, such as an open child."""
        # A parent that waits in this process needs no notification. Anyone else who watches its child polls.
        quietly = self.notifications.is_watched(call.id)
        if (ended := await transitions.end(self.pipeline, call, outcome, attempt, quietly=quietly)) is None:
            return None
        self.notifications.wake(call.id)
        self.announce_end(ended)
        return ended.call

    async def _after_attempt(self, claim: Claim) -> None:
        for policy in self.policies:
            await policy.after_attempt(claim.call, claim.skill)


class LockedCall:
    """A call that is locked together with its ancestors. What is done to it is announced after the commit."""

    def __init__(self, lifecycle: Lifecycle, transaction: Transaction, line: list[Call]) -> None:
        self._lifecycle = lifecycle
        self.transaction = transaction
        *self._ancestors, self.call = line
        self.afterwards: list[Callable[[], None]] = []

    async def stop(self, error: Error) -> Call:
        """End the call from outside. If it is running, its worker hears of this and kills the runner."""
        return await self._stop(self.call, error, is_top=True)

    async def end_wait(self) -> None:
        """Queue the call if one of its waits is over, or end it if that wait has expired."""
        call, transaction = self.call, self.transaction
        if call.status != Status.WAITING or call.held_outcome:
            await waits.clear(transaction, call)
        elif (wait := await waits.first_over(transaction, call)) and wait["expiry"]:
            await self.stop(Error.parse(wait["expiry"]))
        elif wait:
            await waits.leave(transaction, call)
            queued = await transitions.wake(transaction, call)
            self.afterwards.append(partial(self._lifecycle.broker.enqueue, queued))

    async def conclude(self, verdict: Outcome | TryAgain, attempt: AttemptEnd) -> Call:
        """Record the end of the running attempt."""
        if isinstance(verdict, Outcome):
            return await self._end(self.call, verdict, attempt, is_top=True)
        queued = await transitions.requeue(
            self.transaction, self.call, attempt, verdict.delay, verdict.cut_off
        )
        assert queued
        self.afterwards.append(
            partial(self._lifecycle.events.will_retry, queued, attempt.error_code, verdict.delay)
        )
        return queued

    async def report_late(self, mine: Call, verdict: Outcome | TryAgain, attempt: AttemptEnd) -> Call:
        """For an attempt that someone else ended. If they could not know its outcome, this report settles it."""
        call = self.call
        await transitions.report_late(self.transaction, mine, attempt)
        if (
            call.claims == mine.claims
            and call.status == Status.OUTCOME_UNKNOWN
            and call.error
            and call.stops_by
            and not call.undoing  # or a late success would stand on steps that have been undone
        ):
            if isinstance(verdict, Outcome) and verdict.status != Status.OUTCOME_UNKNOWN:
                return await self.settle(verdict)
            if isinstance(verdict, TryAgain) and not verdict.cut_off and call.effects == "once":
                error = Error(
                    call.error.code, f"{call.skill} was interrupted, and did not take effect.", True
                )
                return await self.settle(Outcome(Status.FAILED, error=error))
        return await lookups.get(self.transaction, call.id)

    async def settle(self, outcome: Outcome) -> Call:
        """Settle an unknown outcome, and the others that were unknown only because of it."""
        await self._settle_resends(self.call, outcome)
        return await self._settle_with_ancestors(outcome)

    async def _settle_resends(self, call: Call, outcome: Outcome) -> None:
        """Calls that share an idempotency key share one effect, so the success of one is that of all."""
        if outcome.status != Status.SUCCEEDED or call.effects != "idempotent":
            return
        for twin in await repeats.unknown_under_same_key(self.transaction, call):
            line = await transitions.lock(self.transaction, [*twin.ancestors, twin.id])
            other = LockedCall(self._lifecycle, self.transaction, line)
            is_unknown = other.call.status == Status.OUTCOME_UNKNOWN and not other.call.held_outcome
            if is_unknown and not await lookups.unknown_below(self.transaction, twin):
                await other._settle_with_ancestors(outcome)
                self.afterwards += other.afterwards

    async def _settle_with_ancestors(self, outcome: Outcome) -> Call:
        settled = child = await self._settle(self.call, outcome)
        for parent in reversed(self._ancestors):
            if parent.undoing == Undoing.PAUSED:
                await transitions.set_undoing(self.transaction, parent, Undoing.UNDER_WAY)
            cause = parent.error.details.get("child", {}).get("id") if parent.error else None
            if parent.status != Status.OUTCOME_UNKNOWN or not parent.error or cause != str(child.id):
                break
            if parent.held_outcome:  # it is settled when its steps have been undone
                break
            child = await self._settle(parent, effects.after_child_settled(parent, parent.error, child))
        return settled

    async def pause_undoing(self, unknown: Outcome) -> Call:
        """Hand the call to a person. It keeps its reserved units, to go on with afterwards."""
        return await self._end_undoing(unknown, Undoing.PAUSED)

    async def finish_undoing(self, outcome: Outcome) -> Call:
        await undos.release(self.transaction, self.call)
        return await self._end_undoing(outcome, Undoing.OVER)

    async def _end_undoing(self, outcome: Outcome, undoing: Undoing) -> Call:
        call = self.call = await transitions.set_undoing(self.transaction, self.call, undoing)
        if not call.has_ended:
            return await self._record_end(call, await self._with_effects(call, outcome), None, is_top=True)
        if outcome.status == Status.OUTCOME_UNKNOWN:
            return await self._settle(call, outcome)  # only the account of it changes
        return await self.settle(outcome)

    async def _settle(self, call: Call, outcome: Outcome) -> Call:
        settled = await transitions.settle(self.transaction, call, await self._with_effects(call, outcome))
        assert settled
        self.afterwards.append(partial(self._lifecycle.events.settled, settled))
        return settled

    async def _stop(self, call: Call, error: Error, *, is_top: bool) -> Call:
        if call.held_outcome:  # it has been stopped already, and nothing stops its undos
            return call
        if call.status == Status.WAITING:
            await waits.leave(self.transaction, call)
            await open_waits.drop_all(self.transaction, call)
        attempt = AttemptEnd(error.code, runner_stopped=False) if call.status == Status.RUNNING else None
        return await self._end(call, effects.when_stopped(call, error), attempt, is_top=is_top)

    async def _end(self, call: Call, outcome: Outcome, attempt: AttemptEnd | None, *, is_top: bool) -> Call:
        assert call.version_id
        transaction = self.transaction
        skill = await self._lifecycle.catalog.version(call.version_id, transaction)
        must_wait = call.undoing == Undoing.ARMED and outcome.error is not None
        if skill.manifest.has_children:
            for child in await transitions.lock_open_children(transaction, call):
                stopped = await self._stop(child, _parent_ended(call, outcome), is_top=False)
                must_wait |= not stopped.has_ended
            if not must_wait:
                outcome = await self._with_effects(call, outcome)
        if (
            outcome.status == Status.OUTCOME_UNKNOWN
            and outcome.error
            and await undos.any_around(transaction, call)
        ):
            # A resend from elsewhere would report as done what the parent is about to undo.
            outcome = replace(outcome, error=effects.not_to_be_repeated(outcome.error))
        if call.resend_of:
            await self._settle_resends(call, outcome)
        for policy in self._lifecycle.policies:
            outcome = await policy.at_end(transaction, call, skill, outcome)
        if must_wait:
            held = await transitions.hold_outcome(transaction, call, outcome, attempt)
            assert held
            return held
        if call.undoing == Undoing.ARMED:
            await transitions.set_undoing(transaction, call, Undoing.OVER)
            await undos.release(transaction, call)
        return await self._record_end(call, outcome, attempt, is_top=is_top)

    async def _record_end(
        self, call: Call, outcome: Outcome, attempt: AttemptEnd | None, *, is_top: bool
    ) -> Call:
        parent = self._ancestors[-1] if is_top and self._ancestors else None
        if parent and parent.undoing and outcome.error and outcome.status != Status.OUTCOME_UNKNOWN:
            await undos.release(self.transaction, parent, call)
        ended = await transitions.end(self.transaction, call, outcome, attempt, wake_parent=is_top)
        assert ended
        self.afterwards.append(partial(self._lifecycle.announce_end, ended))
        return ended.call

    async def _with_effects(self, call: Call, outcome: Outcome) -> Outcome:
        """A failure must not hide what the call's descendants have done, or invite doing it again."""
        if outcome.error is None or not (done := await undos.standing_effects(self.transaction, call)):
            return outcome
        names = (
            row["skill"] + (" (outcome unknown)" if row["status"] != "succeeded" else "") for row in done
        )
        error = effects.not_to_be_repeated(outcome.error)
        message = f"{error.message} Already run, and not to be repeated: {', '.join(dict.fromkeys(names))}."
        return replace(
            outcome, error=replace(error, message=message, details={**error.details, "effects": done})
        )


def _parent_ended(parent: Call, outcome: Outcome) -> Error:
    if outcome.error and outcome.error.code == Code.DEADLINE_EXCEEDED:
        return Error(Code.DEADLINE_EXCEEDED, "The deadline passed.")
    return Error(Code.CANCELLED, f"It was stopped because its parent, {parent.skill}, ended.")

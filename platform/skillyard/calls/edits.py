"""Changing a call under lock, with all that follows for its children, its parent and its policies."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from skillyard.calls import effects
from skillyard.calls.effects import TryAgain
from skillyard.calls.policies import approval, breaker, cache, limits, twins
from skillyard.calls.undo import undos
from skillyard.errors import Code
from skillyard.sdk.statuses import Status
from skillyard.store import transitions
from skillyard.store.database import Transaction
from skillyard.store.records import AttemptEnd, Call, Error, Outcome, Undoing

if TYPE_CHECKING:
    from skillyard.server.engine import Engine

MAX_EFFECTS_LISTED = 100


@asynccontextmanager
async def editing(engine: "Engine", call: Call) -> AsyncIterator["Edit"]:
    """Lock a call and its ancestors. What was done is announced once it is committed."""
    async with engine.database.transaction() as transaction:
        edit = Edit(engine, transaction, await transitions.lock(transaction, [*call.ancestors, call.id]))
        yield edit
    for announce in edit.afterwards:
        announce()


def announce_end(engine: "Engine", ended: transitions.Ended) -> None:
    call = ended.call
    engine.announcer.ended(call)
    if ended.parent_lane and call.parent_id and call.finished_at:
        engine.broker.nudge(call.parent_id, ended.parent_lane, call.finished_at)


class Edit:
    def __init__(self, engine: "Engine", transaction: Transaction, line: list[Call]) -> None:
        self._engine = engine
        self.transaction = transaction
        *self._ancestors, self.call = line
        self.afterwards: list[Callable[[], None]] = []

    async def stop(self, error: Error) -> Call:
        """End the call from outside. If it is running, its worker hears of this and kills the runner."""
        return await self._stop(self.call, error, is_top=True)

    async def conclude(self, verdict: Outcome | TryAgain, attempt: AttemptEnd) -> Call:
        """Record the end of the running attempt."""
        if isinstance(verdict, Outcome):
            return await self._end(self.call, verdict, attempt, is_top=True)
        queued = await transitions.requeue(
            self.transaction, self.call, attempt, verdict.delay, verdict.cut_off
        )
        assert queued
        self.afterwards.append(
            partial(self._engine.announcer.will_retry, queued, attempt.error_code, verdict.delay)
        )
        return queued

    async def settle(self, outcome: Outcome) -> Call:
        """Settle an unknown outcome, and the others that were unknown only because of it."""
        await self._settle_resends(self.call, outcome)
        return await self._settle_line(outcome)

    async def _settle_resends(self, call: Call, outcome: Outcome) -> None:
        """Calls that share an idempotency key share one effect, so the success of one is that of all."""
        if outcome.status != Status.SUCCEEDED or call.effects != "idempotent":
            return
        for twin in await twins.unknown_under_same_key(self.transaction, call):
            line = await transitions.lock(self.transaction, [*twin.ancestors, twin.id])
            edit = Edit(self._engine, self.transaction, line)
            if edit.call.status == Status.OUTCOME_UNKNOWN and not edit.call.held_outcome:
                await edit._settle_line(outcome)
                self.afterwards += edit.afterwards

    async def _settle_line(self, outcome: Outcome) -> Call:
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
        self.afterwards.append(partial(self._engine.announcer.settled, settled))
        return settled

    async def _stop(self, call: Call, error: Error, *, is_top: bool) -> Call:
        if call.held_outcome:  # it has been stopped already, and nothing stops its undos
            return call
        attempt = AttemptEnd(error.code, runner_stopped=False) if call.status == Status.RUNNING else None
        return await self._end(call, effects.when_stopped(call, error), attempt, is_top=is_top)

    async def _end(self, call: Call, outcome: Outcome, attempt: AttemptEnd | None, *, is_top: bool) -> Call:
        assert call.version_id
        transaction = self.transaction
        manifest = (await self._engine.catalog.version(call.version_id, transaction)).manifest
        must_wait = call.undoing == Undoing.ARMED and outcome.error is not None
        if manifest.has_children:
            for child in await transitions.lock_open_children(transaction, call):
                stopped = await self._stop(child, _parent_ended(call, outcome), is_top=False)
                must_wait |= not stopped.has_ended
            if not must_wait:
                outcome = await self._with_effects(call, outcome)
        if outcome.status == Status.OUTCOME_UNKNOWN and outcome.error and await self._has_undo(call):
            # A resend from elsewhere would report as done what the parent is about to undo.
            outcome = replace(outcome, error=effects.not_to_be_repeated(outcome.error))
        if call.resend_of:
            await self._settle_resends(call, outcome)
        if call.status == Status.AWAITING_APPROVAL:
            await approval.record(transaction, call, "withdrawn")
            await transitions.restart_clocks(transaction, call)
        if call.held_for == limits.TURN:
            await limits.give_up_turn(transaction, call)
        if manifest.breaker and outcome.is_fault:
            await breaker.count_fault(transaction, call, manifest.breaker)
        elif manifest.breaker and outcome.status == Status.SUCCEEDED:
            await breaker.count_success(transaction, call)
        if manifest.cache and call.cache_key:
            outcome = await cache.apply(transaction, call, outcome, manifest.cache)
        if must_wait:
            held = await transitions.hold_outcome(transaction, call, outcome, attempt)
            assert held
            return held
        if call.undoing == Undoing.ARMED:
            await transitions.set_undoing(transaction, call, Undoing.OVER)
            await undos.release(transaction, call)
        return await self._record_end(call, outcome, attempt, is_top=is_top)

    async def _has_undo(self, call: Call) -> bool:
        sql = "SELECT 1 FROM undos WHERE call_id = ANY(%(line)s) OR parent_id = %(id)s LIMIT 1"
        return bool(await self.transaction.fetch(sql, {"line": [*call.ancestors, call.id], "id": call.id}))

    async def _record_end(
        self, call: Call, outcome: Outcome, attempt: AttemptEnd | None, *, is_top: bool
    ) -> Call:
        parent = self._ancestors[-1] if is_top and self._ancestors else None
        if parent and parent.undoing and outcome.error and outcome.status != Status.OUTCOME_UNKNOWN:
            await undos.release(self.transaction, parent, call)
        ended = await transitions.end(self.transaction, call, outcome, attempt, wake_parent=is_top)
        assert ended
        self.afterwards.append(partial(announce_end, self._engine, ended))
        return ended.call

    async def _with_effects(self, call: Call, outcome: Outcome) -> Outcome:
        """A failure must not hide what the call's descendants have done, or invite doing it again."""
        if outcome.error is None:
            return outcome
        sql = """
            SELECT id::text, skill, status FROM calls
            WHERE request_id = %(request_id)s AND %(id)s = ANY(ancestors) AND effects <> 'none'
              AND status IN ('succeeded', 'outcome_unknown') AND undoes IS NOT DISTINCT FROM %(undoes)s
              AND NOT EXISTS (SELECT FROM undos WHERE undone AND call_id = ANY(ancestors || id))
            ORDER BY created_at LIMIT %(limit)s"""
        parameters = {"request_id": call.request_id, "id": call.id, "undoes": call.undoes}
        if not (done := await self.transaction.fetch(sql, {**parameters, "limit": MAX_EFFECTS_LISTED})):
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

"""A parent's calls to other skills: admitted once, run in its slot where they can be, and found again on replay."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.calls.admission import Parent
from skillyard.calls.requests import Request
from skillyard.calls.submissions import Submission
from skillyard.common import large
from skillyard.errors import Forbidden, Rejection
from skillyard.sdk.statuses import Status
from skillyard.store import lookups
from skillyard.store.database import until_available
from skillyard.store.records import Call
from skillyard_worker.waiting import Waiting

if TYPE_CHECKING:
    from skillyard_worker.attempt import Attempt

# Branches of an async parent may reach their recorded calls in another order than before.
CATCH_UP_SECONDS = 1.0
CATCH_UP_TICK_SECONDS = 0.25
CATCH_UP_SHARE = 0.75  # of the timeout, at most, so that a stray is reported as one
# A child that cannot start is rejected this long before its parent's timeout, so that the parent hears of it.
LAST_WORD_SECONDS = 0.25

Identity = tuple[bytes, int]


@dataclass(slots=True)
class Asked:
    """A call that the parent asks for. Large arguments stay text except while they are being looked at."""

    read: Callable[[], Submission]
    size: int = 0  # of that text
    skill: str = ""
    step: str | None = None
    occurrence: int = 0


class Children:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._engine = attempt.engine
        self._request: Request | None = None
        self._seen: Counter[bytes] = Counter()
        self._recorded: dict[Identity, Call] = {}
        self._single_steps: dict[str, Identity] = {}
        self._effects_ahead: dict[Identity, Call] = {}  # recorded, and not yet reached again
        self._caught_up = asyncio.Event()
        self._identifying = asyncio.Lock()  # keeps calls in the order in which they were made
        self._admitting = asyncio.Lock()
        self._is_closed = False
        self._waiting = Waiting(attempt)
        self.failed: dict[str, Call] = {}
        self.any_stale = False
        self.were_awaited = False  # when the attempt was cut off
        self.mismatch: str | None = None

    @property
    def suspension(self) -> tuple[list[UUID], int] | None:
        return None if self.mismatch else self._waiting.suspension

    @property
    def are_awaited(self) -> bool:
        return self._waiting.unfinished > 0

    async def load_record(self) -> None:
        call = self._attempt.call
        if call.claims == 1 or not self._attempt.skill.manifest.has_children:
            return
        children = await until_available(
            lambda: lookups.where(self._engine.database, "parent_id = %(id)s", {"id": call.id})
        )
        self._recorded = {(child.fingerprint, child.occurrence): child for child in children}
        if self._attempt.skill.manifest.execute.runtime == "workflow":
            # A step outside loops runs once, so its record stands even if an upgrade has changed its arguments.
            # In a loop, other arguments may mean another item.
            steps = {child.step: identity for identity, child in self._recorded.items()}
            self._single_steps = {
                step: identity for step, identity in steps.items() if step and "[" not in step
            }
        self._effects_ahead = {
            identity: child
            for identity, child in self._recorded.items()
            if not child.read_only and child.status != Status.REJECTED
        }

    async def call(self, asked: list[Asked]) -> list[Call]:
        """The children, once all have ended. `asked` is emptied, so that no arguments are held meanwhile."""
        async with self._identifying:
            recorded = [await self._identify(one) for one in asked]
        try:
            with self._waiting.for_batch(len(asked)):
                await self._refuse_stray(
                    [one for one, child in zip(asked, recorded, strict=True) if not child]
                )
                # All are admitted before any runs, so the budget goes to them in order.
                children = await self._attempt.slot.run_to_the_end(self._admit_missing(asked, recorded))
                asked.clear()
                ended = await self._waiting.until_ended(children)
        except asyncio.CancelledError:
            self.were_awaited = True
            raise
        self.failed.update((str(child.id), replace(child, arguments=None)) for child in ended if child.error)
        self.any_stale |= any(child.stale for child in ended)
        return ended

    async def close(self) -> None:
        """No child is admitted after this returns, so the parent's end sees them all."""
        self._is_closed = True
        async with self._admitting:
            pass

    async def standing(self) -> tuple[Key, Request]:
        """On whose behalf the parent runs."""
        call = self._attempt.call
        self._request = self._request or await until_available(
            lambda: self._engine.requests.get(call.request_id)
        )
        if key := await until_available(lambda: self._engine.keys.get(call.key_id)):
            return key, self._request
        raise Forbidden("The API key that made this call has been revoked.")

    async def _identify(self, asked: Asked) -> Call | None:
        """By what is called and how often so far, never by timing."""
        async with large.turn(self._attempt.owner, asked.size):
            submission = asked.read().read(self._engine.settings)
            fingerprint = self._engine.digests.of(submission.identity)
            if asked.size:
                await asyncio.sleep(0)  # A large gather is read a call at a time, between others' work.
        self._seen[fingerprint] += 1
        asked.skill, asked.step, asked.occurrence = submission.skill, submission.step, self._seen[fingerprint]
        identity = self._single_steps.get(asked.step or "", (fingerprint, asked.occurrence))
        if self._effects_ahead.pop(identity, None) and not self._effects_ahead:
            self._caught_up.set()
        return self._recorded.get(identity)

    async def _refuse_stray(self, new: list[Asked]) -> None:
        """A new effect, while a recorded one has not been asked for again, is taken to stand in its place."""
        for asked in new:
            if self._skipped_for(asked) and await self._has_effects(asked):
                await self._let_branches_catch_up(asked)
                if skipped := self._skipped_for(asked):
                    self.mismatch = (
                        f"On replay, {self._attempt.call.skill} made a new call of {asked.skill} where it had "
                        f"called {skipped.skill} before. Its author must put clocks, randomness and reads in ctx.step."
                    )
                    self._attempt.interrupt()
                    await asyncio.Future()  # the skill gets no answer, and this is cancelled with it

    async def _let_branches_catch_up(self, asked: Asked) -> None:
        """A branch does its own work again, so it gets twice the time that its recorded call took to reach."""
        call, waited = self._attempt.call, 0.0
        assert call.started_at and call.timeout_seconds
        while skipped := self._skipped_for(asked):
            took = (skipped.created_at - call.started_at).total_seconds()
            if waited >= min(CATCH_UP_SECONDS + 2 * took, CATCH_UP_SHARE * call.timeout_seconds):
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._caught_up.wait(), CATCH_UP_TICK_SECONDS)
            # Counted in ticks that Postgres answers: a stall of ours or of its holds up the branches too.
            await until_available(lambda: self._engine.database.fetch("SELECT"))
            waited += CATCH_UP_TICK_SECONDS

    def _skipped_for(self, asked: Asked) -> Call | None:
        """A call that names its step can stand only in that step's place, however far other branches lag."""
        return next((child for child in self._effects_ahead.values() if child.step == asked.step), None)

    async def _has_effects(self, asked: Asked) -> bool:
        _, request = await self.standing()
        catalog, parent = self._engine.catalog, self._attempt.skill
        try:
            return not (
                await until_available(lambda: catalog.resolve(asked.skill, request.pin, parent=parent))
            ).read_only
        except Rejection:
            return False

    async def _admit_missing(self, asked: list[Asked], recorded: list[Call | None]) -> list[Call]:
        async with self._admitting:
            return [child or await self._admit(one) for one, child in zip(asked, recorded, strict=True)]

    async def _admit(self, asked: Asked) -> Call:
        attempt = self._attempt
        key, request = await self.standing()
        parent = Parent(
            attempt.call,
            attempt.skill,
            attempt.secrets,
            self._start_by(),
            self._waiting.unfinished,
            self._waiting.give_head_start,
        )

        async def admit() -> Call:
            async with large.turn(attempt.owner, asked.size):
                if self._is_closed:
                    raise asyncio.CancelledError
                submission = asked.read()
                submission.occurrence = asked.occurrence
                return await self._engine.admission.admit(key, request, submission, parent)

        child = await until_available(admit)
        if (
            child.status == Status.QUEUED
            and child.published_at
            and child.queue not in attempt.supervisor.queues
        ):
            self._engine.broker.publish(child)
        return replace(child, arguments=None, secrets=None, result=None)  # a gather may hold 10,000 of them

    def _start_by(self) -> datetime | None:
        call, ends_in = self._attempt.call, self._attempt.ends_in
        if call.effects != "once":
            return call.start_by
        own = call.read_at + timedelta(seconds=ends_in - min(LAST_WORD_SECONDS, ends_in / 10))
        return min(own, call.start_by or own)

"""A parent's calls to other skills: admitted once, run in its slot where they can be, and found again on replay."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING
from uuid import UUID

from skillyard.calls import lookups
from skillyard.calls.admission import Parent
from skillyard.calls.records import Call
from skillyard.calls.requests import Request
from skillyard.calls.submissions import Submission
from skillyard.errors import Forbidden, Rejection
from skillyard.keys import Key
from skillyard.statuses import Status
from skillyard.store.database import until_available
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

    async def call(self, submissions: list[Submission]) -> list[Call]:
        """The children, once all have ended."""
        recorded = [self._identify(submission) for submission in submissions]
        try:
            with self._waiting.for_batch(len(submissions)):
                await self._refuse_stray(
                    [s for s, child in zip(submissions, recorded, strict=True) if not child]
                )
                # All are admitted before any runs, so the budget goes to them in order.
                children = await self._attempt.slot.run_to_the_end(self._admit_missing(submissions, recorded))
                ended = await self._waiting.until_ended(children)
        except asyncio.CancelledError:
            self.were_awaited = True
            raise
        self.failed.update((str(child.id), child) for child in ended if child.error)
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

    def _identify(self, submission: Submission) -> Call | None:
        """By what is called and how often so far, never by timing."""
        fingerprint = self._engine.digests.of(submission.read(self._engine.settings).identity)
        self._seen[fingerprint] += 1
        submission.occurrence = self._seen[fingerprint]
        identity = self._single_steps.get(submission.step or "", (fingerprint, submission.occurrence))
        if self._effects_ahead.pop(identity, None) and not self._effects_ahead:
            self._caught_up.set()
        return self._recorded.get(identity)

    async def _refuse_stray(self, new: list[Submission]) -> None:
        """A new effect, while a recorded one has not been asked for again, is taken to stand in its place."""
        for submission in new:
            if self._skipped_for(submission) and await self._has_effects(submission):
                await self._let_branches_catch_up(submission)
                if skipped := self._skipped_for(submission):
                    self.mismatch = (
                        f"On replay, {self._attempt.call.skill} made a new call of {submission.skill} where it had "
                        f"called {skipped.skill} before. Its author must put clocks, randomness and reads in ctx.step."
                    )
                    self._attempt.interrupt()
                    await asyncio.Future()  # the skill gets no answer, and this is cancelled with it

    async def _let_branches_catch_up(self, submission: Submission) -> None:
        """A branch does its own work again, so it gets twice the time that its recorded call took to reach."""
        call, waited = self._attempt.call, 0.0
        assert call.started_at and call.timeout_seconds
        while skipped := self._skipped_for(submission):
            took = (skipped.created_at - call.started_at).total_seconds()
            if waited >= min(CATCH_UP_SECONDS + 2 * took, CATCH_UP_SHARE * call.timeout_seconds):
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._caught_up.wait(), CATCH_UP_TICK_SECONDS)
            # Counted in ticks that Postgres answers: a stall of ours or of its holds up the branches too.
            await until_available(lambda: self._engine.database.fetch("SELECT"))
            waited += CATCH_UP_TICK_SECONDS

    def _skipped_for(self, submission: Submission) -> Call | None:
        """A call that names its step can stand only in that step's place, however far other branches lag."""
        return next((child for child in self._effects_ahead.values() if child.step == submission.step), None)

    async def _has_effects(self, submission: Submission) -> bool:
        _, request = await self.standing()
        catalog, parent = self._engine.catalog, self._attempt.skill
        try:
            return not (
                await until_available(lambda: catalog.resolve(submission.skill, request.pin, parent=parent))
            ).read_only
        except Rejection:
            return False

    async def _admit_missing(self, submissions: list[Submission], recorded: list[Call | None]) -> list[Call]:
        async with self._admitting:
            return [child or await self._admit(s) for s, child in zip(submissions, recorded, strict=True)]

    async def _admit(self, submission: Submission) -> Call:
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
            if self._is_closed:
                raise asyncio.CancelledError
            return await self._engine.admission.admit(key, request, submission, parent)

        child = await until_available(admit)
        if (
            child.status == Status.QUEUED
            and child.published_at
            and child.queue not in attempt.supervisor.queues
        ):
            self._engine.broker.publish(child)
        return child

    def _start_by(self) -> datetime | None:
        call, ends_in = self._attempt.call, self._attempt.ends_in
        if call.effects != "once":
            return call.start_by
        own = call.read_at + timedelta(seconds=ends_in - min(LAST_WORD_SECONDS, ends_in / 10))
        return min(own, call.start_by or own)

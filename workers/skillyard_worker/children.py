"""A parent's calls to other skills: found in its record or else admitted, and run in its slot where they can be."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.calls.admission import Admission, Parent
from skillyard.calls.requests import Request
from skillyard.calls.submissions import Submission
from skillyard.calls.waits import ChildrenEnd
from skillyard.common import large
from skillyard.messaging.notifications import Notifications
from skillyard.sdk.statuses import Status
from skillyard.store import lookups
from skillyard.store.database import Database, until_available
from skillyard.store.records import Call, Error, Undoing
from skillyard_worker.early_result import EarlyResult
from skillyard_worker.inheritance import Inheritance
from skillyard_worker.prefetch import Prefetch
from skillyard_worker.replay import Replay
from skillyard_worker.slot import Slot
from skillyard_worker.suspension import Suspension

# A back-off or a rate limit shorter than this is waited out, because a replay costs more.
SHORT_WAIT_SECONDS = 1.0
# How long a child may be in other hands before its parent gives up the slot.
ELSEWHERE_SECONDS = 0.25
LOOK_AGAIN_SECONDS = 0.2
# A batch keeps this much of its results at hand. The rest go from Postgres straight to the runner.
KEPT_CHARACTERS = 1024 * 1024


@dataclass(slots=True)
class ChildRequest:
    """A call that the parent asks for. Large arguments stay text except while they are being looked at."""

    read: Callable[[], Submission]
    size: int = 0  # of that text
    skill: str = ""
    step: str | None = None
    occurrence: int = 0
    replay_key: str | None = None
    fingerprint: bytes = b""
    retry_of: Call | None = None
    is_from_model: bool = False


@dataclass
class ChildFacts:
    """What the attempt's verdict needs to know of its children, charges and waits."""

    failed: dict[str, Call] = field(default_factory=dict)
    refusals: dict[str, Error] = field(default_factory=dict)  # of charges, and waits' timeouts, by message
    any_stale: bool = False
    were_awaited: bool = False  # when the attempt was cut off
    mismatch: str | None = None


@dataclass(kw_only=True)
class Children:
    parent: Parent
    replay: Replay
    prefetch: Prefetch
    inheritance: Inheritance | None  # if the parent is a retry
    slot: Slot
    suspension: Suspension
    facts: ChildFacts
    early: EarlyResult
    admission: Admission
    database: Database
    notifications: Notifications
    width: asyncio.Semaphore  # how many of them may run at once
    key_and_request: Callable[[], Awaitable[tuple[Key, Request]]]
    stop_runner: Callable[[], None]
    _identifying: asyncio.Lock = field(default_factory=asyncio.Lock)  # keeps calls in the order asked
    _admitting: asyncio.Lock = field(default_factory=asyncio.Lock)
    _is_closed: bool = False
    _begun: dict[UUID, asyncio.Future[Call | None]] = field(default_factory=dict)  # see `_admit`

    async def call(self, asked: list[ChildRequest], is_step_running: Callable[[], bool] = bool) -> list[Call]:
        """The children, once all have ended. `asked` is emptied, so that no arguments are held meanwhile."""
        async with self._identifying:
            recorded = [await self._identify(one) for one in asked]
        try:
            with self.suspension.waiting(wait := ChildrenEnd(len(asked), is_step_running=is_step_running)):
                await self._refuse_stray(
                    [one for one, child in zip(asked, recorded, strict=True) if not child]
                )
                # All are admitted before any runs, so the budget goes to them in order.
                children = await self.slot.run_to_the_end(self._admit_missing(asked, recorded))
                asked.clear()
                ended = await self._follow_all(children, wait)
        except asyncio.CancelledError:
            self.facts.were_awaited = True
            raise
        self.facts.failed.update(
            (str(child.id), replace(child, arguments=None)) for child in ended if child.error
        )
        self.facts.any_stale |= any(child.stale for child in ended)
        return ended

    async def close(self) -> None:
        """No child is admitted after this returns, so the parent's end sees them all."""
        self._is_closed = True
        async with self._admitting:
            pass

    async def _identify(self, asked: ChildRequest) -> Call | None:
        async with large.turn(self.parent.call.owner, asked.size):
            fingerprint = self.admission.fingerprint(submission := asked.read())
            if asked.size:
                await asyncio.sleep(0)  # A large gather is read a call at a time, between others' work.
        asked.skill, asked.step = submission.skill, submission.step
        asked.occurrence, child = self.replay.find(fingerprint, asked.step, asked.replay_key)
        if child is None:
            del submission  # Large arguments are held only within the turn.
            await self.prefetch.read_unused_children()
            child = self.replay.child(fingerprint, asked.step, asked.occurrence)
        if self.inheritance and not child:
            asked.fingerprint = fingerprint
            # Recorded replies go on from what their model was told, and may themselves repeat a failed call.
            keep_any = asked.is_from_model and self.parent.call.resend_of is not None
            child, asked.retry_of = self.inheritance.find((fingerprint, asked.occurrence), keep_any)
        return child

    async def _refuse_stray(self, new: list[ChildRequest]) -> None:
        """Fails a replay that starts a new effect before it has asked again for a recorded one."""
        parent = self.parent.call
        for asked in new:
            await self._refuse_stray_retry(asked)
            if not (self.replay.skipped_for(asked.step) and await self._has_effects(asked.skill)):
                continue
            if skipped := await self.replay.still_skipped(parent, asked.step, lambda: self._reload(parent)):
                self.facts.mismatch = (
                    f"On replay, {parent.skill} made a new call of {asked.skill} where it had "
                    f"called {skipped.skill} before. Its author must put clocks, randomness and reads in ctx.step."
                )
                self.stop_runner()
                await asyncio.Future()  # the skill gets no answer, and this is cancelled with it

    async def _refuse_stray_retry(self, asked: ChildRequest) -> None:
        """The same for a retry, whose new version or new reads may ask for an earlier effect in other words."""
        parent, earlier = self.parent.call, self.inheritance
        if not (earlier and earlier.may_stray((asked.fingerprint, asked.occurrence))):
            return
        if await self._has_effects(asked.skill) and (skipped := await earlier.still_skipped(parent)):
            self.facts.mismatch = (
                f"On its retry, {parent.skill} made a new call of {asked.skill} before it had asked again for "
                f"call {skipped.id} of {skipped.skill}, which may have taken effect."
            )
            self.stop_runner()
            await asyncio.Future()

    async def _has_effects(self, skill: str) -> bool:
        _, request = await self.key_and_request()
        return await until_available(lambda: self.admission.has_effects(skill, request, self.parent))

    async def _admit_missing(self, asked: list[ChildRequest], recorded: list[Call | None]) -> list[Call]:
        async with self._admitting:
            return [child or await self._admit(one) for one, child in zip(asked, recorded, strict=True)]

    async def _admit(self, asked: ChildRequest) -> Call:
        key, request = await self.key_and_request()
        parent = replace(self.parent, local_queues=self.slot.worker.queues)
        is_alone = (
            sum(wait.unfinished for wait in self.suspension.waits if isinstance(wait, ChildrenEnd)) == 1
        )

        async def admit() -> Call:
            if asked.size:  # A turn for a large value is not held through the wait below.
                await self.early.holds()
            async with large.turn(parent.call.owner, asked.size):
                submission = asked.read()
                submission.occurrence, submission.retry_of = asked.occurrence, asked.retry_of
                checked = await self.admission.check(key, request, submission, parent)
                if not await self.early.holds() or self._is_closed:
                    raise asyncio.CancelledError
                if is_alone and not asked.size and checked.is_plain and checked.call.picked:
                    # The claim is sent right behind the admission. They share a commit.
                    # If the admission fails, the claim finds nothing.
                    self._begun[checked.call.id] = self._begin(checked.call, asked)
                return await self.admission.record(checked)

        # A gather may hold 10,000 children, so none keeps its values.
        return (await until_available(admit)).replace(arguments=None, secrets=None, result=None)

    def _begin(self, child: Call, asked: ChildRequest) -> asyncio.Future[Call | None]:
        # The result of a model's tool call may be read back from Postgres at once.
        if child.read_only and self.parent.call.effects == "none" and not asked.is_from_model:
            return self.early.run(child)
        return self.slot.run_to_the_end(self.slot.worker.run(child, self.slot))

    async def _follow_all(self, children: list[Call], wait: ChildrenEnd) -> list[Call]:
        if len(children) == 1:
            return [await self._follow(children[0], wait, KEPT_CHARACTERS)]
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._follow(one, wait, KEPT_CHARACTERS // len(children)))
                for one in children
            ]
        return [task.result() for task in tasks]

    async def _follow(self, child: Call, wait: ChildrenEnd, room: int) -> Call:
        """Runs the child here whenever it is due, and otherwise watches it, until it has ended."""
        slot = self.slot
        with self.notifications.watch(child.id) as watch:
            since = time.monotonic()
            while not child.has_ended:
                if self._can_take(child):
                    wait.out_of_reach.discard(child.id)
                    async with self.width:
                        begun = self._begun.pop(child.id, None)
                        ran = await (begun or slot.run_to_the_end(slot.worker.run(child, slot)))
                    if ran:
                        child, since = ran, time.monotonic()
                        continue
                    child = await self._reload(child)
                if child.undoing == Undoing.UNDER_WAY and not child.has_ended:
                    # A parent that cannot suspend may hold the only slot in which these undos could run.
                    child = await slot.run_to_the_end(slot.worker.unwind(child, slot))
                if child.has_ended:
                    break
                if self._is_long_wait(child, time.monotonic() - since):
                    wait.out_of_reach.add(child.id)
                    self.suspension.consider()
                await watch.changed(_pause(child))
                child = await self._reload(child)
        wait.out_of_reach.discard(child.id)
        wait.unfinished -= 1
        self.suspension.consider()
        return replace(child, result=None) if len(child.result or "") > room else child

    def _can_take(self, child: Call) -> bool:
        """A child that is out of time is taken on any queue, since the claim only rejects it."""
        is_out_of_time = child.status == Status.QUEUED and child.seconds_until(child.last_start) <= 0
        return is_out_of_time or (child.is_due and child.queue in self.slot.worker.queues)

    async def _reload(self, child: Call) -> Call:
        return await until_available(lambda: lookups.brief(self.database, child.id))

    def _is_long_wait(self, child: Call, waited: float) -> bool:
        if child.status in (Status.AWAITING_APPROVAL, Status.WAITING):
            return True
        if child.status == Status.QUEUED and child.run_at and child.queue in self.slot.worker.queues:
            return waited + child.seconds_until(child.run_at) > SHORT_WAIT_SECONDS
        return waited >= ELSEWHERE_SECONDS


def _pause(child: Call) -> float:
    """Until the child is worth another look, unless news of it comes first."""
    if child.status == Status.QUEUED and child.run_at:
        return max(0.005, min(child.seconds_until(child.run_at), child.seconds_until(child.last_start)))
    return LOOK_AGAIN_SECONDS

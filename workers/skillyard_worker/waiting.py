"""How a parent waits: it runs its children in its own slot, and suspends when it can do nothing for long."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING
from uuid import UUID

from skillyard.sdk.statuses import Status
from skillyard.store import lookups
from skillyard.store.database import until_available
from skillyard.store.records import Call, Undoing

if TYPE_CHECKING:
    from skillyard_worker.attempt import Attempt

# A back-off or a rate limit shorter than this is waited out, because a replay costs more.
SHORT_WAIT_SECONDS = 1.0
# How long a child may be in other hands before its parent gives up the slot.
ELSEWHERE_SECONDS = 0.25
# An async parent that has just been answered may be about to make its next call.
SETTLE_SECONDS = 0.05
LOOK_AGAIN_SECONDS = 0.2
# A batch keeps this much of its results at hand. The rest go from Postgres straight to the runner.
KEPT_CHARACTERS = 1024 * 1024


class Waiting:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._engine = attempt.engine
        self._batches = 0
        self.unfinished = 0
        self._out_of_reach: set[UUID] = set()
        self._head_starts: dict[UUID, asyncio.Future[Call | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.suspension: tuple[list[UUID], int] | None = None  # the children awaited, and how many must end

    @cached_property
    def _width(self) -> Callable[[], AbstractAsyncContextManager[object]]:
        return self._attempt.supervisor.gather_width()

    @contextmanager
    def for_batch(self, size: int) -> Iterator[None]:
        self._batches += 1
        self.unfinished += size
        try:
            yield
        finally:
            self._batches -= 1

    def give_head_start(self, child: Call) -> None:
        """Claim a lone child right behind its admission, in the same commit. If that fails, so does this."""
        attempt = self._attempt
        if self.unfinished == 1 and child.queue in attempt.supervisor.queues:
            run = attempt.supervisor.run(child, attempt.slot)
            self._head_starts[child.id] = attempt.slot.run_to_the_end(run)

    async def until_ended(self, children: list[Call]) -> list[Call]:
        if len(children) == 1:
            return [await self._follow(children[0], KEPT_CHARACTERS)]
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._follow(child, KEPT_CHARACTERS // len(children))) for child in children
            ]
        return [task.result() for task in tasks]

    async def _follow(self, child: Call, room: int) -> Call:
        with self._engine.watchers.watch(child.id) as watch:
            since = time.monotonic()
            while not child.has_ended:
                if self._can_take(child):
                    if ran := await self._run_here(child):
                        child, since = ran, time.monotonic()
                        continue
                    if (child := await self._reload(child)).has_ended:
                        break
                if child.undoing == Undoing.UNDER_WAY and (child := await self._unwind_here(child)).has_ended:
                    break
                if self._is_long_wait(child, time.monotonic() - since):
                    self._out_of_reach.add(child.id)
                    self._consider_suspending()
                await watch.changed(_pause(child))
                child = await self._reload(child)
        if len(child.result or "") > room:
            child = replace(child, result=None)
        self._out_of_reach.discard(child.id)
        self.unfinished -= 1
        self._consider_suspending()
        return child

    def _can_take(self, child: Call) -> bool:
        """Taking one that is out of time rejects it, which need not wait for a worker of its queue."""
        is_out_of_time = child.status == Status.QUEUED and child.seconds_until(child.last_start) <= 0
        return is_out_of_time or (child.is_due and child.queue in self._attempt.supervisor.queues)

    async def _run_here(self, child: Call) -> Call | None:
        attempt = self._attempt
        self._out_of_reach.discard(child.id)
        async with self._width():
            if head_start := self._head_starts.pop(child.id, None):
                return await head_start
            return await attempt.slot.run_to_the_end(attempt.supervisor.run(child, attempt.slot))

    async def _unwind_here(self, child: Call) -> Call:
        """A parent that cannot suspend may hold the only slot in which its child's undos could run."""
        attempt = self._attempt
        return await attempt.slot.run_to_the_end(attempt.supervisor.unwind(child, attempt.slot))

    async def _reload(self, child: Call) -> Call:
        return await until_available(lambda: lookups.brief(self._engine.database, child.id))

    def _is_long_wait(self, child: Call, waited: float) -> bool:
        if child.status in (Status.AWAITING_APPROVAL, Status.WAITING):
            return True
        if child.status == Status.QUEUED and child.run_at and child.queue in self._attempt.supervisor.queues:
            return waited + child.seconds_until(child.run_at) > SHORT_WAIT_SECONDS
        return waited >= ELSEWHERE_SECONDS

    def _consider_suspending(self) -> None:
        call = self._attempt.call
        # Under a `once` call the slot is not freed by suspending, and may be the only one there is.
        if self._is_stuck() and self._timer is None and call.effects != "once" and call.start_by is None:
            self._timer = asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._suspend_if_stuck)

    def _suspend_if_stuck(self) -> None:
        self._timer = None
        if self._is_stuck() and self._attempt.runner and self.suspension is None:
            # One batch is of no use until it is whole. Of several, any may let the parent go on.
            self.suspension = list(self._out_of_reach), self.unfinished if self._batches == 1 else 1
            self._attempt.interrupt()

    def _is_stuck(self) -> bool:
        return 0 < self.unfinished == len(self._out_of_reach)


def _pause(child: Call) -> float:
    """Until the child is worth another look, unless news of it comes first."""
    if child.status == Status.QUEUED and child.run_at:
        return max(0.005, min(child.seconds_until(child.run_at), child.seconds_until(child.last_start)))
    return LOOK_AGAIN_SECONDS

"""Back-pressure. Each caller has a backlog of its own, so one caller's flood costs only that caller."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field

from skillyard.calls.policies.base import AdmissionContext, Policy
from skillyard.errors import Code, Rejection
from skillyard.messaging.broker import lanes_of
from skillyard.sdk.statuses import Status
from skillyard.store import limits
from skillyard.store.database import Database

# How many of a caller's calls may wait in the front lanes; the rest wait in the bulk ones.
FRONT_PLACES = 32
RECOUNT_SECONDS = 0.1

_QUEUED = "are already waiting to run", "in a few seconds", 2
_AWAITING = "already await approval", "once some are decided", 60


@dataclass
class _Count:
    """The last count plus what was admitted since, so that most calls need no query."""

    front: int = FRONT_PLACES
    total: int = 0
    trusted_until: float = 0
    counting: asyncio.Lock = field(default_factory=asyncio.Lock)


class Backlog(Policy):
    def __init__(self, database: Database, limit: int) -> None:
        self._database = database
        self._limit = limit
        # Approvals are counted apart, so that slow approvers never stop a caller's other work.
        self._counts: defaultdict[tuple[str, Status], _Count] = defaultdict(_Count)

    async def at_admission(self, context: AdmissionContext) -> None:
        call = context.call
        is_queued = call.status == Status.QUEUED
        # A refused undo would leave its step standing, and a queued child is bounded by its request's budget.
        if call.cached or call.undoes or (is_queued and call.ancestors):
            return
        count = await self._count(call.caller, call.status)
        if count.total >= self._limit:
            state, advice, seconds = _QUEUED if is_queued else _AWAITING
            message = f"{self._limit:,} of your calls {state}. Try again {advice}."
            raise Rejection(Code.OVERLOADED, message, retryable=True, retry_after_seconds=seconds)
        count.total += 1
        if is_queued and count.front >= FRONT_PLACES:
            call.lane = lanes_of(context.resolved.skill.manifest.execute.queue)[1]
        else:
            count.front += 1

    async def _count(self, caller: str, status: Status) -> _Count:
        count = self._counts[caller, status]
        if self._is_doubtful(count, status):
            async with count.counting:
                if self._is_doubtful(count, status):
                    row = await limits.backlog(self._database, caller, status)
                    count.front, count.total = row["front"], row["total"]
                    # A long backlog is slow to count and slow to change. A short one is neither.
                    count.trusted_until = time.monotonic() + RECOUNT_SECONDS * (
                        count.total >= FRONT_PLACES // 2
                    )
        return count

    def _is_doubtful(self, count: _Count, status: Status) -> bool:
        """Queued calls are many, so their estimate is checked only when it would hold one back."""
        is_full = count.front >= FRONT_PLACES or count.total >= self._limit
        return (is_full or status != Status.QUEUED) and time.monotonic() >= count.trusted_until

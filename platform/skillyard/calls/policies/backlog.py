"""Back-pressure. Each caller has a backlog of its own, so one caller's flood costs only that caller."""

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass, field

from skillyard.errors import Code, Rejection
from skillyard.messaging.broker import lanes_of
from skillyard.store.database import Database
from skillyard.store.records import Call

# How many of a caller's calls may wait in the front lanes; the rest wait in the bulk ones.
FRONT_PLACES = 32
RECOUNT_SECONDS = 0.1
RETRY_AFTER_SECONDS = 2


def lane_of_child(queue: str, parent: Call, siblings: int) -> str:
    """A flood is no less of one for being sent through a parent."""
    front, bulk = lanes_of(queue)
    return bulk if siblings > FRONT_PLACES or parent.lane != parent.queue else front


@dataclass
class _Count:
    """The last count plus what was admitted since. It errs high, so it is checked only when it would matter."""

    front: int = FRONT_PLACES
    total: int = 0
    trusted_until: float = 0
    counting: asyncio.Lock = field(default_factory=asyncio.Lock)


class Backlog:
    def __init__(self, database: Database, limit: int) -> None:
        self._database = database
        self._limit = limit
        self._counts: defaultdict[str, _Count] = defaultdict(_Count)
        self._awaiting: defaultdict[str, _Count] = defaultdict(_Count)

    async def place(self, caller: str, queue: str) -> str:
        """The lane for a new root call, or `overloaded`."""
        count = self._counts[caller]
        if self._is_doubtful(count):
            async with count.counting:
                if self._is_doubtful(count):
                    await self._recount(caller, count)
        if count.total >= self._limit:
            raise Rejection(
                Code.OVERLOADED,
                f"{self._limit:,} of your calls are already waiting to run. Try again in a few seconds.",
                retryable=True,
                retry_after_seconds=RETRY_AFTER_SECONDS,
            )
        front, bulk = lanes_of(queue)
        count.total += 1
        if count.front >= FRONT_PLACES:
            return bulk
        count.front += 1
        return front

    async def place_for_approval(self, caller: str) -> None:
        """Counted apart from queued calls, so that slow approvers never stop the caller's other work."""
        count = self._awaiting[caller]
        async with count.counting:
            if time.monotonic() >= count.trusted_until:
                sql = """
                    SELECT count(*) AS total FROM calls
                    WHERE status = 'awaiting_approval' AND finished_at IS NULL AND caller = %(caller)s"""
                [row] = await self._database.fetch(sql, {"caller": caller})
                count.total, count.trusted_until = row["total"], time.monotonic() + RECOUNT_SECONDS
        if count.total >= self._limit:
            message = (
                f"{self._limit:,} of your calls already await approval. Try again once some are decided."
            )
            raise Rejection(Code.OVERLOADED, message, retryable=True, retry_after_seconds=60)
        count.total += 1

    def _is_doubtful(self, count: _Count) -> bool:
        is_full = count.front >= FRONT_PLACES or count.total >= self._limit
        return is_full and time.monotonic() >= count.trusted_until

    async def _recount(self, caller: str, count: _Count) -> None:
        sql = """
            SELECT count(*) AS total, count(*) FILTER (WHERE held_for IS NULL AND lane NOT LIKE '%%.bulk') AS front
            FROM calls WHERE status = 'queued' AND finished_at IS NULL AND caller = %(caller)s"""
        [row] = await self._database.fetch(sql, {"caller": caller})
        count.front, count.total = row["front"], row["total"]
        # A long backlog is slow to count and slow to change. A short one is neither.
        count.trusted_until = time.monotonic() + RECOUNT_SECONDS * (count.total >= FRONT_PLACES // 2)

"""What a running call can wait for. A long wait suspends it, and it is replayed when the wait is over.

A kind of wait is a subclass of `Wait`. A call is woken by the clock, at a wait's `until`, or when as many of
its children have ended as were `missing`. Waking too early is harmless: the replay waits again.
"""

from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from skillyard.store import lookups, transitions
from skillyard.store.database import Transaction
from skillyard.store.records import Call


class Wait:
    until: datetime | None = None

    @property
    def is_long(self) -> bool:
        """Whether giving up the runner is now worth the cost of a replay."""
        return True

    async def missing(self, transaction: Transaction) -> int:
        """How many things must still happen before the wait is over. The call is locked."""
        return 1


@dataclass(eq=False)
class ChildrenEnd(Wait):
    """The end of every child of one `ctx.call` or `ctx.gather`."""

    unfinished: int
    out_of_reach: set[UUID] = field(default_factory=set)  # those that this worker can do nothing for

    @property
    def is_long(self) -> bool:
        return 0 < self.unfinished == len(self.out_of_reach)

    async def missing(self, transaction: Transaction) -> int:
        return await lookups.count_open(transaction, list(self.out_of_reach))


async def suspend(transaction: Transaction, call: Call, waits: list[Wait], log: str) -> Call | None:
    """Gives up the worker until any of the waits is over. None if the attempt no longer holds the call."""
    await transitions.lock(transaction, [call.id])  # A child takes this lock to end, so none is missed.
    missing = min([await wait.missing(transaction) for wait in waits])
    until = min((wait.until for wait in waits if wait.until), default=None)
    return await transitions.suspend(transaction, call, missing, until, log)

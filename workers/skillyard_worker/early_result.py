"""Lets a parent that has no effects go on with a read-only child's result while Postgres is still writing it.

Only the parent's own process knows the result early. Whatever it asks for next waits for the write, and so does its
end. If the record turns out otherwise, as when the child was cancelled just then, the parent is stopped and replayed.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from uuid import UUID

from skillyard.sdk.statuses import Status
from skillyard.store import values
from skillyard.store.database import Database
from skillyard.store.records import Call
from skillyard_worker.slot import Slot
from skillyard_worker.suspension import Suspension

# These write nothing, or wait by themselves. Held back, they would be lost if the parent ended meanwhile.
_NEVER_HELD = ("scrub", "span", "progress")


class EarlyResult:
    """For one attempt of a parent. Its next child waits for the write, so only one result is ever early."""

    def __init__(
        self, slot: Slot, database: Database, suspension: Suspension, stop_runner: Callable[[], None]
    ) -> None:
        self._slot, self._database = slot, database
        self._suspension, self._stop_runner = suspension, stop_runner
        self._written: asyncio.Event | None = None
        self._large: dict[UUID, bytes] = {}  # only until it is written, however slowly the parent reads
        self._in_order = asyncio.Lock()
        self._is_wrong = False

    def run(self, child: Call) -> asyncio.Future[Call | None]:
        """Like `LocalWorker.run`, except that a success may be given before it is on record."""
        ran: asyncio.Future[Call | None] = asyncio.Future()
        self._slot.run_to_the_end(self._run(child, ran))
        return ran

    async def holds(self) -> bool:
        """Waits for the write, and says whether all that the parent was given is on record."""
        if self._written:
            await self._written.wait()
        return not self._is_wrong

    async def hold_back(self, op: object) -> None:
        """Delays a `ctx` request, and keeps requests in order. A call may be checked meanwhile, and waits later."""
        if op in _NEVER_HELD:
            return
        async with self._in_order:
            if op != "call" and not await self.holds():
                await asyncio.Future()  # The skill gets no answer, and this is cancelled with it.

    async def read(self, child: Call) -> AsyncIterator[bytes]:
        """Any child's large result: from memory while it is being written, and the rest from Postgres."""
        start = 0
        while child.id in self._large:
            yield (piece := self._large[child.id][start : start + values.PIECE_BYTES])
            if len(piece) < values.PIECE_BYTES:
                return
            start += len(piece)
        async for piece in values.result(self._database, child, patient=True, skip=start):
            yield piece

    async def _run(self, child: Call, ran: asyncio.Future[Call | None]) -> None:
        given = recorded = None
        written, until_written = asyncio.Event(), ExitStack()

        def give(succeeded: Call) -> None:
            nonlocal given
            if not ran.done():
                given, self._written = values.without_large(succeeded), written
                # A branch whose next request is held back must not be taken for one that has finished.
                until_written.enter_context(self._suspension.busy())
                if succeeded.result and not given.result:
                    self._large[child.id] = succeeded.result.encode()
                ran.set_result(given)

        try:
            recorded = await self._slot.worker.run(child, self._slot, give)
        except Exception as error:
            if ran.done():
                raise
            ran.set_exception(error)
        finally:
            if not ran.done():
                ran.set_result(recorded)
            if given and not (
                recorded and (recorded.status, recorded.claims) == (Status.SUCCEEDED, given.claims)
            ):
                self._is_wrong = True
                self._stop_runner()
            self._large.pop(child.id, None)
            written.set()
            until_written.close()

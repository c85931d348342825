"""Finds a resumed or retried parent's earlier children again, and notices when it strays from them."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from skillyard.sdk.statuses import Status
from skillyard.store.records import Call

# Branches of an async parent may reach their recorded calls in another order than before.
CATCH_UP_SECONDS = 1.0
CATCH_UP_TICK_SECONDS = 0.25
CATCH_UP_SHARE = 0.75  # of the timeout, at most, so that a stray is reported as one


class Replay:
    """A child is known by what was called and how often so far, never by timing."""

    def __init__(self, recorded: list[Call], is_workflow: bool) -> None:
        self._seen: Counter[bytes] = Counter()
        self._recorded = {(child.fingerprint, child.occurrence): child for child in recorded}
        # A workflow's step outside loops runs once, so its record stands even if an upgrade has changed
        # its arguments. In a loop, other arguments may mean another item.
        self._single_steps = {
            one.step: one for one in recorded if is_workflow and one.step and "[" not in one.step
        }
        self._effects_ahead = {
            one.id: one for one in recorded if not one.read_only and one.status != Status.REJECTED
        }
        self._caught_up = asyncio.Event()

    def find(self, fingerprint: bytes, step: str | None) -> tuple[int, Call | None]:
        """Which occurrence of this call it is, and the child that it made before, if any."""
        self._seen[fingerprint] += 1
        occurrence = self._seen[fingerprint]
        child = self._single_steps.get(step or "") or self._recorded.get((fingerprint, occurrence))
        if child and self._effects_ahead.pop(child.id, None) and not self._effects_ahead:
            self._caught_up.set()
        return occurrence, child

    def skipped_for(self, step: str | None) -> Call | None:
        """A recorded effect that has not been asked for again. A call that names its step can replace only that."""
        return next((child for child in self._effects_ahead.values() if child.step == step), None)

    async def still_skipped(
        self, parent: Call, step: str | None, ping: Callable[[], Awaitable[object]]
    ) -> Call | None:
        """A lagging branch does its own work again, so it gets twice the time that it took before."""
        assert parent.started_at and parent.timeout_seconds
        waited = 0.0
        while skipped := self.skipped_for(step):
            took = (skipped.created_at - parent.started_at).total_seconds()
            if waited >= min(CATCH_UP_SECONDS + 2 * took, CATCH_UP_SHARE * parent.timeout_seconds):
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(self._caught_up.wait(), CATCH_UP_TICK_SECONDS)
            await (
                ping()
            )  # Only time in which Postgres answers counts, since an outage holds up the branches too.
            waited += CATCH_UP_TICK_SECONDS
        return skipped

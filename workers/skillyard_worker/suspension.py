"""Suspends an attempt once everything that it waits for will take long."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skillyard.calls.waits import Wait
from skillyard.store.records import Call

# An async skill that has just been answered may be about to make its next call.
SETTLE_SECONDS = 0.05


class Suspension:
    def __init__(self, call: Call, stop_runner: Callable[[], None]) -> None:
        # A `once` call cannot be replayed. A `once` ancestor keeps the slot anyway, and it may be the only one.
        self._is_possible = call.effects != "once" and call.start_by is None
        self._stop_runner = stop_runner
        self._timer: asyncio.TimerHandle | None = None
        self.waits: list[Wait] = []
        self.suspended_for: list[Wait] = []  # set when the runner is stopped

    @contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        """A `ctx` handler waits inside this block. If the attempt suspends, the handler is cancelled."""
        self.waits.append(wait)
        self.consider()
        try:
            yield
        finally:
            self.waits.remove(wait)
            self.consider()

    def consider(self) -> None:
        """Call this when a wait may have become long."""
        if self._is_possible and self._timer is None and self._is_stuck():
            self._timer = asyncio.get_running_loop().call_later(SETTLE_SECONDS, self._suspend_if_stuck)

    def _suspend_if_stuck(self) -> None:
        self._timer = None
        if self._is_stuck() and not self.suspended_for:
            self.suspended_for = list(self.waits)
            self._stop_runner()

    def _is_stuck(self) -> bool:
        return bool(self.waits) and all(wait.is_long for wait in self.waits)

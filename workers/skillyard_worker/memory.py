"""The worker's memory budget. Each call reserves what its version is expected to need before it is claimed.

Idle processes give way first. After that a call waits until there is room, which is what narrows a gather.
Nothing deadlocks: when every call in progress is waiting for a child, the deepest child starts regardless.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from skillyard.common.settings import MIB, Settings
from skillyard.store.records import Call
from skillyard_worker.isolation import usage
from skillyard_worker.isolation.pool import RunnerPool
from skillyard_worker.isolation.runner import Runner

# Smaller calls overtake one that does not fit, until it is this old.
OVERTAKING_SECONDS = 10

# Processes are cheaper to kill several at a time, so an eviction frees up to this much more than it must.
_EVICTED_AHEAD_BYTES = 32 * MIB

# The pause between measurements: the least, the most, and its ratio to the time that one takes.
_WHEN_TIGHT = 0.05, 0.5, 10
_OTHERWISE = 2.0, 10.0, 50


@dataclass(eq=False)
class Reservation:
    size: int
    version_id: int | None = None  # both once the call is claimed
    runner: Runner | None = None
    is_waiting_for_children: Callable[[], bool] = lambda: False


@dataclass(eq=False)
class _Waiter:
    call: Call
    granted: asyncio.Future[Reservation] = field(default_factory=asyncio.Future)


class MemoryBudget:
    def __init__(self, settings: Settings, runners: RunnerPool) -> None:
        self._runners = runners
        self._configured = (settings.worker_memory_mb or 0) * MIB or usage.default_budget()
        self.limit = self._configured
        self._reservations: set[Reservation] = set()
        self._reserved = self._idle_when_measured = 0
        self._waiters: list[_Waiter] = []
        self._is_tight = asyncio.Event()

    @property
    def is_stalled(self) -> bool:
        """No call in progress can end, and so make room, until another starts."""
        return all(each.is_waiting_for_children() for each in self._reservations)

    @property
    def is_overdrawn(self) -> bool:
        return self._runners.memory_used - self._runners.idle_bytes() > self.limit

    def reserve_now(self, version_id: int | None) -> Reservation | None:
        size = self._runners.expected_bytes(version_id)
        if self._waiters or (self._reservations and not self._has_plenty(size) and self._room() < size):
            return None
        return self._add(size)

    async def reserve(self, call: Call, seconds: float = 1.0) -> Reservation | None:
        """None if no room came in time."""
        if reservation := self.reserve_now(call.version_id):
            return reservation
        seconds_left = call.seconds_until(call.last_start)
        self._waiters.append(waiter := _Waiter(call))
        self._is_tight.set()
        try:
            self._grant()
            await asyncio.wait([waiter.granted], timeout=min(seconds, seconds_left))
        except asyncio.CancelledError:
            if waiter.granted.done():
                self.release(waiter.granted.result())
            raise
        finally:
            if not waiter.granted.done():
                self._waiters.remove(waiter)
        if waiter.granted.done():
            return waiter.granted.result()
        # A call that is out of time needs no room: its claim only rejects it.
        return self._add(0) if seconds_left <= seconds else None

    def assign(self, reservation: Reservation, runner: Runner, version_id: int) -> None:
        """The call has its runner. Only now are idle ones evicted, or its own might have been."""
        reservation.runner = runner
        self.resize(reservation, version_id)
        self._evict()

    def resize(self, reservation: Reservation, version_id: int) -> None:
        size = self._runners.expected_bytes(version_id)
        self._reserved += size - reservation.size
        reservation.size, reservation.version_id = size, version_id

    def release(self, reservation: Reservation) -> None:
        self._reservations.remove(reservation)
        self._reserved -= reservation.size
        self._grant()

    async def watch(self) -> None:
        """Measures often while over half of the budget is spoken for, and seldom otherwise."""
        while True:
            began = time.monotonic()
            with suppress(OSError, RuntimeError):  # no descriptors or threads, which the health check reports
                await self._runners.measure()
                self.limit = max(
                    min(self._configured, self._runners.memory_used + usage.spare_on_machine()), 0
                )
            for reservation in self._reservations:
                if reservation.version_id:
                    self.resize(reservation, reservation.version_id)
            self._evict()
            self._grant()
            self._idle_when_measured = self._runners.idle_bytes()
            if not (self._reservations and self._is_over_half()):
                self._is_tight.clear()
            took = time.monotonic() - began
            await asyncio.sleep(_pause(took, *_WHEN_TIGHT))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_tight.wait(), _pause(took, *_OTHERWISE))

    def _grant(self) -> None:
        """The deepest first, since finishing a tree frees the memory of all the parents in it."""
        if not self._waiters:
            return
        room = self._room()
        for waiter in sorted(self._waiters, key=lambda each: (-each.call.depth, each.call.id)):
            call, size = waiter.call, self._runners.expected_bytes(waiter.call.version_id)
            if size <= room or not self._reservations or (call.ancestors and self.is_stalled):
                self._waiters.remove(waiter)
                waiter.granted.set_result(self._add(size))
                room -= size
            elif time.time() - call.created_at.timestamp() > OVERTAKING_SECONDS:
                return

    def _add(self, size: int) -> Reservation:
        self._reservations.add(reservation := Reservation(size))
        self._reserved += size
        if self._is_over_half():
            self._is_tight.set()
        return reservation

    def _evict(self) -> None:
        if self._has_plenty(0):
            return
        # Until its claim, a call reserves the most that any needs, and it may want the very runner that would go.
        unclaimed = sum(each.size for each in self._reservations if each.version_id is None)
        if (excess := self._committed() - unclaimed - self.limit) > 0:
            self._runners.evict(excess + min(self.limit // 100, _EVICTED_AHEAD_BYTES))
            self._is_tight.set()  # what takes their place has yet to be measured

    def _is_over_half(self) -> bool:
        return not self._has_plenty(self.limit // 2 - self._idle_when_measured)

    def _has_plenty(self, size: int) -> bool:
        """A quick test that errs towards no, since it counts running calls twice."""
        return self._runners.memory_used + self._reserved + size <= self.limit

    def _room(self) -> int:
        return self.limit - self._committed() + self._runners.idle_bytes()

    def _committed(self) -> int:
        """What is held now, and what the calls in progress are expected to add to it."""
        runners = self._runners
        growth = (max(each.size - runners.bytes_of(each.runner), 0) for each in self._reservations)
        return runners.memory_used + sum(growth)


def _pause(took: float, least: float, most: float, ratio: float) -> float:
    return min(max(took * ratio, least), most)

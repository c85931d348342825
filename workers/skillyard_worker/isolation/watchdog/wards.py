"""The watchdog's wards: process trees, their limits, and their killing."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from skillyard_worker.isolation.sandbox.shared_memory import SharedMemory
from skillyard_worker.isolation.watchdog import census
from skillyard_worker.isolation.watchdog.census import STRAY, Census
from skillyard_worker.isolation.watchdog.storage import Files, Meter, Subject

# A process stuck in the kernel with SIGKILL pending runs no more of its own code, so stop waiting for it.
_PATIENCE_SECONDS = 5
_FASTEST_ROUND, _SLOWEST_ROUND = 0.05, 0.5
_REST_PER_WORK = 30  # keeps the rounds to about 3% of a core
_THREADS_PER_PROCESS = 8


class Quota(NamedTuple):
    """The limits that are the same for all of a ward's calls."""

    scratch: float = math.inf
    processes: float = math.inf
    own_folder: str | None = None
    import_folder: str | None = None


class Ward:
    def __init__(self, number: int, pid: int, born: float, parent: int) -> None:
        self.number, self.pid, self.born, self.parent = number, pid, born, parent
        self.quota = Quota()
        self.call = (
            object()
        )  # replaced with the limits, so that one call's files are not held against the next
        self.deadline = self.lease = self.memory = math.inf
        self.reason: str | None = None
        self.killed_at = 0.0
        self.wait_status: int | None = None

    def is_alive(self) -> bool:
        found = census.status(self.pid)
        if found is None or found.born != self.born:
            return False
        if found.dead:
            self.wait_status = found.wait_status
        return not found.dead


class Wards:
    def __init__(self, shared: SharedMemory) -> None:
        self._shared, self._meter = shared, Meter(shared)
        self._all: dict[int, Ward] = {}
        self._watched: set[Ward] = set()
        self._dying: set[Ward] = set()
        self._census = Census()
        self._next_round = self._next_deadline = self._next_burial = math.inf

    def add(self, number: int, pid: int, parent: int) -> bool:
        """Take on a process, but only if the kernel agrees that it is a child of `parent` and is new."""
        found = census.status(pid)
        if found is None or found.parent != parent or any(ward.pid == pid for ward in self._all.values()):
            return False
        self._all[number] = Ward(number, pid, found.born, parent)
        return True

    def get(self, number: int) -> Ward | None:
        return self._all.get(number)

    def limit(self, ward: Ward, deadline: float, lease: float, memory: float) -> None:
        if deadline != ward.deadline:
            ward.call = object()
        ward.deadline, ward.lease, ward.memory = deadline, lease, memory
        if min(deadline, lease, memory) == math.inf:
            self._watched.discard(ward)
        elif ward.reason is None:
            self._watched.add(ward)
            self._next_deadline = min(self._next_deadline, deadline, lease)
            self._next_round = min(self._next_round, time.monotonic() + _FASTEST_ROUND)

    def kill(self, ward: Ward, reason: str) -> None:
        if ward.reason is None:
            ward.reason, ward.killed_at = reason, time.monotonic()
            self._watched.discard(ward)
            self._dying.add(ward)
            self._next_burial = 0

    def due(self) -> float:
        """When `tend` has work; infinite while nothing runs."""
        return min(self._next_round, self._next_deadline, self._next_burial)

    def tend(self, now: float) -> Iterator[dict[str, Any]]:
        """Enforce the limits, and give an event for each ward whose whole tree is dead."""
        if now >= self._next_deadline:
            self._enforce_deadlines(now)
        if now >= self._next_round:
            self._make_round()
        if now >= self._next_burial:
            yield from self._bury(now)

    def _enforce_deadlines(self, now: float) -> None:
        for ward in list(self._watched):
            if min(ward.deadline, ward.lease) <= now:
                self.kill(ward, "timeout" if ward.deadline <= ward.lease else "lease_lost")
        self._next_deadline = min(
            (min(ward.deadline, ward.lease) for ward in self._watched), default=math.inf
        )

    def _make_round(self) -> None:
        if not self._watched:
            self._next_round = self._next_deadline = math.inf
            return
        began = time.thread_time()
        members = self._count()
        for ward in list(self._watched):
            self._inspect(ward, members.get(ward.pid, []))
        if self._meter.is_idle:
            self._meter.start(
                {
                    ward.call: Subject(
                        [ward.pid, *members.get(ward.pid, [])],
                        ward.quota.own_folder,
                        ward.quota.import_folder,
                    )
                    for ward in self._watched
                }
            )
        rest = (time.thread_time() - began) * _REST_PER_WORK
        self._next_round = time.monotonic() + min(max(rest, _FASTEST_ROUND), _SLOWEST_ROUND)

    def _inspect(self, ward: Ward, others: list[int]) -> None:
        own, usage = census.resident(ward.pid), self._meter.latest.get(ward.call)
        if not own and not ward.is_alive():
            self.kill(ward, "exited")
        elif _has_too_many([ward.pid, *others], ward.quota.processes):
            self.kill(ward, "too_many_processes")
        elif _exceeds(ward, own, others, usage.in_memory if usage else {}):
            self.kill(ward, "out_of_memory")
        elif usage and usage.scratch > ward.quota.scratch:
            self.kill(ward, "scratch_full")
            if usage.imported > ward.quota.scratch:  # only the template's end empties that folder
                for relative in self._all.values():
                    if ward.parent == relative.pid:
                        self.kill(relative, "scratch_full")

    def _bury(self, now: float) -> Iterator[dict[str, Any]]:
        # The root first and the count after: only a count taken once the root is dead proves anything.
        alive = {ward for ward in self._dying if ward.is_alive()}
        for ward in alive:
            _kill(-ward.pid)
            _kill(ward.pid)
        members = self._count()
        for owner in (STRAY, *(ward.pid for ward in self._dying)):
            for pid in members.get(owner, []):
                _kill(pid)
        for pid, wait_status in _reap().items():
            for ward in self._all.values():
                if ward.pid == pid:
                    ward.wait_status = wait_status
        for ward in list(self._dying):
            remains = ward in alive or ward.pid in members or STRAY in members
            if not remains or now - ward.killed_at > _PATIENCE_SECONDS:
                self._dying.remove(ward)
                del self._all[ward.number]
                self._shared.release(ward.pid)
                yield {"ward": ward.number, "reason": ward.reason, "wait_status": ward.wait_status}
        youngest = max((ward.killed_at for ward in self._dying), default=None)
        self._next_burial = math.inf if youngest is None else now + min(0.001 + abs(now - youngest) / 2, 0.05)

    def _count(self) -> dict[int, list[int]]:
        return self._census.take({ward.pid for ward in self._all.values()})


def kill_descendants() -> None:
    count, give_up = Census(), time.monotonic() + _PATIENCE_SECONDS
    while (strays := count.take(()).get(STRAY)) and time.monotonic() < give_up:
        for pid in strays:
            _kill(pid)
        time.sleep(0.002)
        _reap()


def _has_too_many(pids: list[int], most: float) -> bool:
    return len(pids) > most or sum(map(census.threads, pids)) > most * _THREADS_PER_PROCESS


def _exceeds(ward: Ward, own: int, others: list[int], files: Files) -> bool:
    """Each step is slower and more exact than the one before. `files` are those that lie in memory."""
    if own > ward.memory:
        return True
    pids, room = [ward.pid, *others], ward.memory - sum(files.values())
    if own + sum(map(census.resident, others)) <= room:
        return False
    counted_twice = sum(census.proportional_in(pid, files) for pid in pids) if files else 0
    return sum(map(census.proportional, pids)) - counted_twice > room


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    return statuses

"""Enforces each process tree's deadline, lease, memory and quotas, and kills whole trees."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from skillyard_worker.isolation import procfs
from skillyard_worker.isolation.procfs import STRAY, ProcessScanner
from skillyard_worker.isolation.sandbox.shared_memory import SharedMemory
from skillyard_worker.isolation.watchdog.storage import Files, MeteredTree, StorageMeter

# A process stuck in the kernel with SIGKILL pending runs no more of its own code, so stop waiting for it.
_PATIENCE_SECONDS = 5
_FASTEST_ROUND, _SLOWEST_ROUND = 0.05, 0.5
_REST_PER_WORK = 30  # keeps the rounds to about 3% of a core
_THREADS_PER_PROCESS = 8


class TreeQuota(NamedTuple):
    """The limits that are the same for all of a tree's calls."""

    scratch: float = math.inf
    processes: float = math.inf
    own_folder: str | None = None
    import_folder: str | None = None


class WatchedTree:
    def __init__(self, number: int, pid: int, born: float, parent: int) -> None:
        self.number, self.pid, self.born, self.parent = number, pid, born, parent
        self.quota = TreeQuota()
        self.call = object()  # a new key for each call, so that one call's files do not count for the next
        self.deadline = self.lease = self.memory = math.inf
        self.reason: str | None = None
        self.killed_at = 0.0
        self.wait_status: int | None = None

    def is_alive(self) -> bool:
        found = procfs.status(self.pid)
        if found is None or found.born != self.born:
            return False
        if found.dead:
            self.wait_status = found.wait_status
        return not found.dead


class WatchedTrees:
    def __init__(self, shared: SharedMemory) -> None:
        self._shared, self._meter = shared, StorageMeter(shared)
        self._all: dict[int, WatchedTree] = {}
        self._watched: set[WatchedTree] = set()
        self._dying: set[WatchedTree] = set()
        self._scanner = ProcessScanner()
        self._next_round = self._next_deadline = self._next_kill = math.inf

    def add(self, number: int, pid: int, parent: int) -> bool:
        """Starts watching a process, but only if the kernel agrees that it is a child of `parent` and is new."""
        found = procfs.status(pid)
        if found is None or found.parent != parent or any(tree.pid == pid for tree in self._all.values()):
            return False
        self._all[number] = WatchedTree(number, pid, found.born, parent)
        return True

    def get(self, number: int) -> WatchedTree | None:
        return self._all.get(number)

    def limit(self, tree: WatchedTree, deadline: float, lease: float, memory: float) -> None:
        if deadline != tree.deadline:
            tree.call = object()
        tree.deadline, tree.lease, tree.memory = deadline, lease, memory
        if min(deadline, lease, memory) == math.inf:
            self._watched.discard(tree)
        elif tree.reason is None:
            self._watched.add(tree)
            self._next_deadline = min(self._next_deadline, deadline, lease)
            self._next_round = min(self._next_round, time.monotonic() + _FASTEST_ROUND)

    def kill(self, tree: WatchedTree, reason: str) -> None:
        if tree.reason is None:
            tree.reason, tree.killed_at = reason, time.monotonic()
            self._watched.discard(tree)
            self._dying.add(tree)
            self._next_kill = 0

    def due(self) -> float:
        """When `enforce` has work; infinite while nothing runs."""
        return min(self._next_round, self._next_deadline, self._next_kill)

    def enforce(self, now: float) -> Iterator[dict[str, Any]]:
        """Enforce the limits, and yield an event for each tree that has wholly ended."""
        if now >= self._next_deadline:
            self._enforce_deadlines(now)
        if now >= self._next_round:
            self._make_round()
        if now >= self._next_kill:
            yield from self._finish_kills(now)

    def _enforce_deadlines(self, now: float) -> None:
        for tree in list(self._watched):
            if min(tree.deadline, tree.lease) <= now:
                self.kill(tree, "timeout" if tree.deadline <= tree.lease else "lease_lost")
        deadlines = (min(tree.deadline, tree.lease) for tree in self._watched)
        self._next_deadline = min(deadlines, default=math.inf)

    def _make_round(self) -> None:
        if not self._watched:
            self._next_round = self._next_deadline = math.inf
            return
        began = time.thread_time()
        members = self._scan()
        for tree in list(self._watched):
            self._inspect(tree, members.get(tree.pid, []))
        if self._meter.is_idle:
            self._meter.start({tree.call: _metered(tree, members) for tree in self._watched})
        rest = (time.thread_time() - began) * _REST_PER_WORK
        if all(min(tree.deadline, tree.lease) == math.inf for tree in self._watched):
            rest = _SLOWEST_ROUND  # No call is running, only libraries' threads in idle runners.
        self._next_round = time.monotonic() + min(max(rest, _FASTEST_ROUND), _SLOWEST_ROUND)

    def _inspect(self, tree: WatchedTree, others: list[int]) -> None:
        own, usage = procfs.resident(tree.pid), self._meter.latest.get(tree.call)
        if not own and not tree.is_alive():
            self.kill(tree, "exited")
        elif _has_too_many([tree.pid, *others], tree.quota.processes):
            self.kill(tree, "too_many_processes")
        elif _exceeds(tree, own, others, usage.in_memory if usage else {}):
            self.kill(tree, "out_of_memory")
        elif usage and usage.scratch > tree.quota.scratch:
            self.kill(tree, "scratch_full")
            if usage.imported > tree.quota.scratch:  # only the template's end empties that folder
                for relative in self._all.values():
                    if tree.parent == relative.pid:
                        self.kill(relative, "scratch_full")

    def _finish_kills(self, now: float) -> Iterator[dict[str, Any]]:
        # Check the roots before the scan: a living root could start a process that the scan misses.
        alive = {tree for tree in self._dying if tree.is_alive()}
        for tree in alive:
            _kill(-tree.pid)
            _kill(tree.pid)
        members = self._scan()
        for owner in (STRAY, *(tree.pid for tree in self._dying)):
            for pid in members.get(owner, []):
                _kill(pid)
        for pid, wait_status in _reap().items():
            for tree in self._all.values():
                if tree.pid == pid:
                    tree.wait_status = wait_status
        for tree in list(self._dying):
            remains = tree in alive or tree.pid in members or STRAY in members
            if not remains or now - tree.killed_at > _PATIENCE_SECONDS:
                self._dying.remove(tree)
                del self._all[tree.number]
                self._shared.release(tree.pid)
                yield {"tree": tree.number, "reason": tree.reason, "wait_status": tree.wait_status}
        youngest = max((tree.killed_at for tree in self._dying), default=None)
        self._next_kill = math.inf if youngest is None else now + min(0.001 + abs(now - youngest) / 2, 0.05)

    def _scan(self) -> dict[int, list[int]]:
        return self._scanner.scan({tree.pid for tree in self._all.values()})


def kill_descendants() -> None:
    scanner, give_up = ProcessScanner(), time.monotonic() + _PATIENCE_SECONDS
    while (strays := scanner.scan(()).get(STRAY)) and time.monotonic() < give_up:
        for pid in strays:
            _kill(pid)
        time.sleep(0.002)
        _reap()


def _metered(tree: WatchedTree, members: dict[int, list[int]]) -> MeteredTree:
    return MeteredTree(
        [tree.pid, *members.get(tree.pid, [])], tree.quota.own_folder, tree.quota.import_folder
    )


def _has_too_many(pids: list[int], most: float) -> bool:
    return len(pids) > most or sum(map(procfs.threads, pids)) > most * _THREADS_PER_PROCESS


def _exceeds(tree: WatchedTree, own: int, others: list[int], files: Files) -> bool:
    """Whether a tree is over its memory limit, with the cheapest tests first. `files` are those in memory."""
    if own > tree.memory:
        return True
    pids, room = [tree.pid, *others], tree.memory - sum(files.values())
    if own + sum(map(procfs.resident, others)) <= room:
        return False
    counted_twice = sum(procfs.proportional_in(pid, files) for pid in pids) if files else 0
    return sum(map(procfs.proportional, pids)) - counted_twice > room


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    return statuses

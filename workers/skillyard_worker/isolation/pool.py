"""The pool: warm templates and their runners, what each holds in memory, and which to evict."""

import asyncio
import resource
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean
from typing import Self
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from skillyard.common.settings import MIB, Settings
from skillyard.manifest.version import SkillVersion
from skillyard_worker.isolation import usage
from skillyard_worker.isolation.cache import Cache
from skillyard_worker.isolation.child import Child
from skillyard_worker.isolation.host import Host
from skillyard_worker.isolation.jobs import LoadFailed, WorkerFault
from skillyard_worker.isolation.runner import Runner
from skillyard_worker.isolation.sandbox.policy import Policies
from skillyard_worker.isolation.secrets import read_secrets
from skillyard_worker.isolation.templates import Template
from skillyard_worker.isolation.watchdog import census
from skillyard_worker.isolation.watchdog.connection import Watchdog
from skillyard_worker.isolation.workspace import Workspace

CACHE_DAMAGED = "files were deleted from its cache"

# What a call is expected to need until one of its version has ended, or has run for a while.
_FIRST_GUESS_BYTES = 128 * MIB
_GROWN_AFTER_SECONDS = 1.0


class _Version:
    def __init__(self, host: Host, skill: SkillVersion) -> None:
        self.skill = skill
        self._host, self._marker = replace(host, cache_entries=[]), host.workspace.marker
        self.loading = asyncio.create_task(Template.start(self._host, skill))
        self.idle: list[_Process] = []
        self.users = 0
        self.used_at = time.monotonic()
        self.pid = self.size = 0  # of its template
        self._checking: asyncio.Task[bool] | None = None

    def is_usable(self) -> bool:
        if not self.loading.done():
            return True
        failed = self.loading.cancelled() or self.loading.exception()
        return not failed and self.loading.result().child.is_alive() and self._is_in_place()

    async def is_intact(self) -> bool:
        """Whether every file that it was loaded with is still there."""
        if self._checking is None or self._checking.done():
            entries = list(self._host.cache_entries)
            check = asyncio.to_thread(lambda: all(entry.is_intact() for entry in entries))
            self._checking = asyncio.create_task(check)
        return await asyncio.shield(self._checking) and self._is_in_place()

    def close(self) -> None:
        if not self.loading.cancelled() and not self.loading.exception():
            self.loading.result().child.kill()
        for entry in self._host.cache_entries:
            entry.index.touch()
            entry.index.close()

    def _is_in_place(self) -> bool:
        entries = self._host.cache_entries
        return self._marker.is_in_place() and all(entry.index.is_in_place() for entry in entries)


@dataclass(eq=False)
class _Process:
    """A runner's."""

    version: _Version
    child: Child
    since: float  # it has been busy, or idle
    has_served: bool = False
    size: int = 0
    peak: int = 0


class Runners:
    def __init__(self, settings: Settings, fetch_bundle: Callable[[str], Awaitable[bytes]]) -> None:
        self._settings, self._fetch_bundle = settings, fetch_bundle
        self._versions: dict[int, _Version] = {}
        self._processes: set[_Process] = set()
        self._lent: WeakKeyDictionary[Runner, _Process] = WeakKeyDictionary()
        self._census = census.Census()
        self._expected: LRUCache[int, int] = LRUCache(10_000)
        self._most_expected = _FIRST_GUESS_BYTES
        self._freed = 0  # bytes, since the last measurement began
        self.memory_used = 0

    async def __aenter__(self) -> Self:
        _raise_descriptor_limit()
        self.workspace = workspace = Workspace(self._settings)
        cache = Cache(workspace, self._settings.cache_mb * MIB)
        policies = Policies(self._settings, workspace.cache)
        watchdog = Watchdog(workspace.folder, workspace.lock)
        self._host = Host(self._settings, workspace, cache, watchdog, policies, self._fetch_bundle)
        self._expiry = asyncio.create_task(self._expire())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._expiry, *(version.loading for version in self._versions.values())]
        for task in tasks:
            task.cancel()
        await self._host.watchdog.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        for version in self._versions.values():
            version.close()
        await self._host.cache.close()
        await self.workspace.close()

    def is_warm(self, skill: SkillVersion) -> bool:
        """Whether `acquire` needs at most a fork, unless the version's files have been deleted."""
        version = self._versions.get(skill.id)
        if version is None or not version.loading.done():
            return False
        if version.loading.cancelled() or version.loading.exception():
            return False
        template = version.loading.result()
        return template.child.is_alive() and (bool(version.idle) or template.preloaded)

    async def acquire(self, skill: SkillVersion) -> Runner:
        """A runner ready for a job. It never waits for another to come free: nested calls would deadlock."""
        if self._host.watchdog.gone.done():
            raise WorkerFault("its watchdog has ended, so no runner can start")
        try:
            process = await self._take(self._version_of(skill))
        except (OSError, RuntimeError, MemoryError) as error:  # RuntimeError: no thread can be started
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            raise WorkerFault(f"it could not start a runner ({cause})") from error
        runner = Runner(process.child, skill, self._settings, partial(self._hand_back, process))
        self._lent[runner] = process
        return runner

    async def lost_its_files(self, runner: Runner) -> bool:
        """Whether the cache was damaged under a runner. If so, the next call of its version rebuilds it."""
        version = self._lent[runner].version
        if await version.is_intact():
            return False
        self._drop(version)
        return True

    async def prune_cache(self) -> None:
        with suppress(OSError, RuntimeError):  # the worker's health check reports such trouble
            await asyncio.to_thread(self._host.cache.prune)

    def secrets(self, skill: SkillVersion) -> dict[str, str]:
        return read_secrets(skill.manifest.execute, self._settings.secrets_dir)

    async def broken(self) -> None:
        """Returns if the watchdog dies. Every runner is dead by then, and no more can start."""
        await asyncio.shield(self._host.watchdog.gone)

    async def measure(self) -> None:
        """Brings `memory_used` up to date, and all the sizes that the methods below go by."""
        versions, processes = list(self._versions.values()), list(self._processes)
        served, began = {process for process in processes if process.has_served}, time.monotonic()
        pids = {*(version.pid for version in versions), *(process.child.pid for process in processes)} - {0}
        self._freed = 0
        total, found = await asyncio.to_thread(usage.measure, self._census, pids)
        self.memory_used = max(total - self._freed, 0)
        for version in versions:
            version.size = found[version.pid].now if version.pid in found else 0
        after_a_call, in_mid_call = defaultdict(list), defaultdict(list)
        for process in (process for process in processes if process.child.pid in found):
            process.size, peak = found[process.child.pid]
            process.peak = max(process.peak, peak)
            if process in served:
                after_a_call[process.version.skill.id].append(process.peak)
            elif began - process.since >= _GROWN_AFTER_SECONDS:
                in_mid_call[process.version.skill.id].append(process.peak)
        for version_id, peaks in in_mid_call.items():
            self._expected[version_id] = max(self._expected.get(version_id, 0), int(mean(peaks)))
        for version_id, peaks in after_a_call.items():
            self._expected[version_id] = int(mean(peaks))
        self._most_expected = max([_FIRST_GUESS_BYTES, *self._expected.values()])

    def expected_bytes(self, version_id: int | None) -> int:
        """What the runner of one call is likely to hold at its peak. With no version, the most of any."""
        if version_id is None:
            return self._most_expected
        return self._expected.get(version_id, _FIRST_GUESS_BYTES)

    def bytes_of(self, runner: Runner | None) -> int:
        return self._lent[runner].size if runner else 0

    def idle_bytes(self) -> int:
        return sum(each.size for _, each in self._idle())

    def evict(self, wanted_bytes: float = float("inf"), unused_since: float = float("inf")) -> None:
        """Kill idle runners and templates, the least recently used first."""
        for since, each in sorted(self._idle(), key=lambda pair: pair[0]):
            if wanted_bytes <= 0 or since > unused_since:
                return
            wanted_bytes -= each.size
            if isinstance(each, _Version):
                self._drop(each)
            else:
                each.version.idle.remove(each)
                self._kill(each)

    def _idle(self) -> list[tuple[float, _Process | _Version]]:
        """A template comes after its runners."""
        versions = self._versions.values()
        return [
            *((process.since, process) for version in versions for process in version.idle),
            *((each.used_at, each) for each in versions if not each.users and each.loading.done()),
        ]

    def _version_of(self, skill: SkillVersion) -> _Version:
        if version := self._versions.get(skill.id):
            if version.is_usable():
                return version
            self._drop(version)
        self.workspace.restore()
        version = self._versions[skill.id] = _Version(self._host, skill)
        return version

    async def _take(self, version: _Version) -> _Process:
        version.users += 1
        while version.idle:
            if (process := version.idle.pop()).child.is_alive():
                process.since = time.monotonic()
                return process
            self._kill(process)
        try:
            try:
                child = await (await asyncio.shield(version.loading)).fork()
            except (LoadFailed, OSError):
                if await version.is_intact():
                    raise
                self._drop(version)
                raise WorkerFault(CACHE_DAMAGED) from None
        except BaseException:
            self._leave(version)
            raise
        if not version.pid and (status := census.status(child.pid)):
            version.pid = status.parent
        self._processes.add(process := _Process(version, child, time.monotonic()))
        return process

    def _hand_back(self, process: _Process, fit: bool) -> None:
        version = process.version
        if fit and self._versions.get(version.skill.id) is version:
            process.since, process.has_served = time.monotonic(), True
            version.idle.append(process)
        else:
            self._kill(process)
        self._leave(version)

    def _leave(self, version: _Version) -> None:
        version.users -= 1
        version.used_at = time.monotonic()
        if not version.users and self._versions.get(version.skill.id) is not version:
            self._close(version)

    def _drop(self, version: _Version) -> None:
        """Calls in progress go on, and the last of them takes the template with it."""
        if self._versions.get(version.skill.id) is version:
            del self._versions[version.skill.id]
            while version.idle:
                self._kill(version.idle.pop())
            if not version.users:
                self._close(version)

    def _close(self, version: _Version) -> None:
        version.close()
        self._count_as_freed(version)

    def _kill(self, process: _Process) -> None:
        self._processes.remove(process)
        process.child.kill()
        self._count_as_freed(process)

    def _count_as_freed(self, killed: _Process | _Version) -> None:
        self._freed += killed.size
        self.memory_used, killed.size = max(self.memory_used - killed.size, 0), 0

    async def _expire(self) -> None:
        while True:
            await self.prune_cache()
            await asyncio.sleep(self._settings.idle_seconds / 4)
            self.evict(unused_since=time.monotonic() - self._settings.idle_seconds)


def _raise_descriptor_limit() -> None:
    """Each runner takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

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
from skillyard_worker.isolation import procfs, usage
from skillyard_worker.isolation.cache import DiskCache
from skillyard_worker.isolation.jobs import LoadFailed, WorkerFault, read_secrets
from skillyard_worker.isolation.runner import Runner
from skillyard_worker.isolation.sandbox.policy import PolicyBuilder
from skillyard_worker.isolation.sandboxed import SandboxedProcess
from skillyard_worker.isolation.templates import PoolResources, TemplateProcess
from skillyard_worker.isolation.watchdog.connection import Watchdog
from skillyard_worker.isolation.workspace import Workspace

CACHE_DAMAGED = "files were deleted from its cache"

# What a call is expected to need until one of its version has ended, or has run for a while.
_FIRST_GUESS_BYTES = 128 * MIB
_GROWN_AFTER_SECONDS = 1.0


class _LoadedVersion:
    """A loaded version of a skill: its template and its idle runners."""

    def __init__(self, resources: PoolResources, skill: SkillVersion) -> None:
        self.skill = skill
        self._resources, self._marker = replace(resources, cache_entries=[]), resources.workspace.marker
        self.loading = asyncio.create_task(TemplateProcess.start(self._resources, skill))
        self.idle: list[_PooledRunner] = []
        self.users = 0
        self.used_at = time.monotonic()
        self.pid = self.size = 0  # of its template
        self._checking: asyncio.Task[bool] | None = None

    @property
    def template(self) -> TemplateProcess | None:
        """None while it is loading, and if loading failed."""
        is_loaded = self.loading.done() and not (self.loading.cancelled() or self.loading.exception())
        return self.loading.result() if is_loaded else None

    def is_usable(self) -> bool:
        if template := self.template:
            return template.process.is_alive() and self._is_in_place()
        return not self.loading.done()

    async def is_intact(self) -> bool:
        """Whether every file that it was loaded with is still there."""
        if self._checking is None or self._checking.done():
            entries = list(self._resources.cache_entries)
            check = asyncio.to_thread(lambda: all(entry.is_intact() for entry in entries))
            self._checking = asyncio.create_task(check)
        return await asyncio.shield(self._checking) and self._is_in_place()

    def close(self) -> None:
        if template := self.template:
            template.process.kill()
        for entry in self._resources.cache_entries:
            entry.index.touch()
            entry.index.close()

    def _is_in_place(self) -> bool:
        entries = self._resources.cache_entries
        return self._marker.is_in_place() and all(entry.index.is_in_place() for entry in entries)


@dataclass(eq=False)
class _PooledRunner:
    """A runner process, busy or idle. Sizes are in bytes."""

    version: _LoadedVersion
    process: SandboxedProcess
    since: float  # when it last became busy or idle
    has_served: bool = False
    size: int = 0
    peak: int = 0


class RunnerPool:
    def __init__(self, settings: Settings, fetch_bundle: Callable[[str], Awaitable[bytes]]) -> None:
        self._settings, self._fetch_bundle = settings, fetch_bundle
        self._versions: dict[int, _LoadedVersion] = {}
        self._runners: set[_PooledRunner] = set()
        self._lent: WeakKeyDictionary[Runner, _PooledRunner] = WeakKeyDictionary()
        self._scanner = procfs.ProcessScanner()
        self._expected: LRUCache[int, int] = LRUCache(10_000)
        self._most_expected = _FIRST_GUESS_BYTES
        self._freed = 0  # bytes, since the last measurement began
        self.memory_used = 0

    async def __aenter__(self) -> Self:
        _raise_descriptor_limit()
        self.workspace = workspace = Workspace(self._settings)
        cache = DiskCache(workspace, self._settings.cache_mb * MIB)
        policies = PolicyBuilder(self._settings, workspace.cache)
        watchdog = Watchdog(workspace.folder, workspace.lock)
        self._resources = PoolResources(
            self._settings, workspace, cache, watchdog, policies, self._fetch_bundle
        )
        self._expiry = asyncio.create_task(self._expire())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._expiry, *(version.loading for version in self._versions.values())]
        for task in tasks:
            task.cancel()
        await self._resources.watchdog.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        for version in self._versions.values():
            version.close()
        await self._resources.cache.close()
        await self.workspace.close()

    def is_warm(self, skill: SkillVersion) -> bool:
        """Whether `acquire` needs at most a fork, unless the version's files have been deleted."""
        version = self._versions.get(skill.id)
        if version is None or (template := version.template) is None:
            return False
        return template.process.is_alive() and (bool(version.idle) or template.preloaded)

    async def acquire(self, skill: SkillVersion) -> Runner:
        """A runner ready for a job. It never waits for another to come free: nested calls would deadlock."""
        if self._resources.watchdog.gone.done():
            raise WorkerFault("its watchdog has ended, so no runner can start")
        try:
            pooled = await self._take(self._version_of(skill))
        except (OSError, RuntimeError, MemoryError) as error:  # RuntimeError: no thread can be started
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            raise WorkerFault(f"it could not start a runner ({cause})") from error
        runner = Runner(pooled.process, skill, self._settings, partial(self._hand_back, pooled))
        self._lent[runner] = pooled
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
            await asyncio.to_thread(self._resources.cache.prune)

    def secrets(self, skill: SkillVersion) -> dict[str, str]:
        return read_secrets(skill.manifest.execute, self._settings.secrets_dir)

    async def broken(self) -> None:
        """Returns if the watchdog dies. Every runner is dead by then, and no more can start."""
        await asyncio.shield(self._resources.watchdog.gone)

    async def measure(self) -> None:
        """Updates `memory_used`, each runner's size, and what each version's calls are expected to need."""
        versions, runners = list(self._versions.values()), list(self._runners)
        served, began = {pooled for pooled in runners if pooled.has_served}, time.monotonic()
        pids = {*(version.pid for version in versions), *(pooled.process.pid for pooled in runners)} - {0}
        self._freed = 0
        total, found = await asyncio.to_thread(usage.measure, self._scanner, pids)
        self.memory_used = max(total - self._freed, 0)
        for version in versions:
            version.size = found[version.pid].now if version.pid in found else 0
        after_a_call, in_mid_call = defaultdict(list), defaultdict(list)
        for pooled in (pooled for pooled in runners if pooled.process.pid in found):
            pooled.size, peak = found[pooled.process.pid]
            pooled.peak = max(pooled.peak, peak)
            if pooled in served:
                after_a_call[pooled.version.skill.id].append(pooled.peak)
            elif began - pooled.since >= _GROWN_AFTER_SECONDS:
                in_mid_call[pooled.version.skill.id].append(pooled.peak)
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
            if isinstance(each, _LoadedVersion):
                self._drop(each)
            else:
                each.version.idle.remove(each)
                self._kill(each)

    def _idle(self) -> list[tuple[float, _PooledRunner | _LoadedVersion]]:
        """Idle runners and templates, with when each was last used. Runners come before their template."""
        versions = self._versions.values()
        return [
            *((pooled.since, pooled) for version in versions for pooled in version.idle),
            *((each.used_at, each) for each in versions if not each.users and each.loading.done()),
        ]

    def _version_of(self, skill: SkillVersion) -> _LoadedVersion:
        if version := self._versions.get(skill.id):
            if version.is_usable():
                return version
            self._drop(version)
        self.workspace.restore()
        version = self._versions[skill.id] = _LoadedVersion(self._resources, skill)
        return version

    async def _take(self, version: _LoadedVersion) -> _PooledRunner:
        version.users += 1
        while version.idle:
            if (pooled := version.idle.pop()).process.is_alive():
                pooled.since = time.monotonic()
                return pooled
            self._kill(pooled)
        try:
            try:
                process = await (await asyncio.shield(version.loading)).fork()
            except (LoadFailed, OSError):
                if await version.is_intact():
                    raise
                self._drop(version)
                raise WorkerFault(CACHE_DAMAGED) from None
        except BaseException:
            self._leave(version)
            raise
        if not version.pid and (status := procfs.status(process.pid)):
            version.pid = status.parent
        self._runners.add(pooled := _PooledRunner(version, process, time.monotonic()))
        return pooled

    def _hand_back(self, pooled: _PooledRunner, reusable: bool) -> None:
        version = pooled.version
        if reusable and self._versions.get(version.skill.id) is version:
            pooled.since, pooled.has_served = time.monotonic(), True
            version.idle.append(pooled)
        else:
            self._kill(pooled)
        self._leave(version)

    def _leave(self, version: _LoadedVersion) -> None:
        version.users -= 1
        version.used_at = time.monotonic()
        if not version.users and self._versions.get(version.skill.id) is not version:
            self._close(version)

    def _drop(self, version: _LoadedVersion) -> None:
        """Unloads a version. Its running calls go on, and its template is killed when the last one ends."""
        if self._versions.get(version.skill.id) is version:
            del self._versions[version.skill.id]
            while version.idle:
                self._kill(version.idle.pop())
            if not version.users:
                self._close(version)

    def _close(self, version: _LoadedVersion) -> None:
        version.close()
        self._count_as_freed(version)

    def _kill(self, pooled: _PooledRunner) -> None:
        self._runners.remove(pooled)
        pooled.process.kill()
        self._count_as_freed(pooled)

    def _count_as_freed(self, killed: _PooledRunner | _LoadedVersion) -> None:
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

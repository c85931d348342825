"""The pool: lends runners, knows what each warm process holds in memory, and chooses which to evict."""

import asyncio
import resource
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Self
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from skillyard.common.settings import MIB, Settings
from skillyard.manifest.version import SkillVersion
from skillyard_worker.isolation import procfs, usage
from skillyard_worker.isolation.cache import DiskCache
from skillyard_worker.isolation.group import Group, Member, sharing_key
from skillyard_worker.isolation.interpreter import passed_variables, passwords_in
from skillyard_worker.isolation.jobs import LoadFailed, WorkerFault, read_secrets
from skillyard_worker.isolation.runner import Runner
from skillyard_worker.isolation.sandbox.policy import PolicyBuilder
from skillyard_worker.isolation.templates import Base, PoolResources
from skillyard_worker.isolation.watchdog.connection import Watchdog
from skillyard_worker.isolation.workspace import Workspace

CACHE_DAMAGED = "files were deleted from its cache"

# What a call is expected to need until one of its version has ended, or has run for a while.
_FIRST_GUESS_BYTES = 128 * MIB
_GROWN_AFTER_SECONDS = 1.0
_NEW_PROCESS_BYTES = 8 * MIB  # until it has been measured
# Each measurement takes in every busy or new process, and this many of the others in turn.
_MEASURED_IN_TURN = 32


class RunnerPool:
    def __init__(self, settings: Settings, fetch_bundle: Callable[[str], Awaitable[bytes]]) -> None:
        self._settings, self._fetch_bundle = settings, fetch_bundle
        self._passed = passed_variables(settings.pass_variables)
        self._passwords = passwords_in(self._passed)
        self._groups: dict[Hashable, Group] = {}
        self._members: set[Member] = set()
        self._lent: WeakKeyDictionary[Runner, Member] = WeakKeyDictionary()
        self._starting: set[asyncio.Task[Member]] = set()
        # Idle runners and unused groups with their sizes, in the order of eviction.
        self._idle: OrderedDict[Member | Group, int] = OrderedDict()
        self._idle_bytes = 0
        self._evicted: LRUCache[Hashable, float] = LRUCache(100_000)  # when each such group was last used
        self._scanner = procfs.ProcessScanner()
        self._expected: LRUCache[int, int] = LRUCache(10_000)
        self._most_expected = _FIRST_GUESS_BYTES
        self.memory_used = 0

    async def __aenter__(self) -> Self:
        _raise_descriptor_limit()
        self.workspace = workspace = Workspace(self._settings)
        cache = DiskCache(workspace, self._settings.cache_mb * MIB)
        policies = PolicyBuilder(self._settings, workspace.cache)
        watchdog = Watchdog(workspace.folder, workspace.lock)
        base = Base(watchdog, self._settings)
        self._resources = PoolResources(
            self._settings, workspace, cache, watchdog, base, policies, self._fetch_bundle
        )
        await base.running()
        self._expiry = asyncio.create_task(self._expire())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._expiry, *self._starting]
        for task in tasks:
            task.cancel()
        await self._resources.watchdog.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._resources.base.close()
        for group in self._groups.values():
            group.close()
        await self._resources.cache.close()
        await self.workspace.close()

    def is_warm(self, skill: SkillVersion, secrets: dict[str, str]) -> bool:
        """Whether `acquire` needs at most a fork, unless the skill's files have been deleted."""
        group = self._groups.get(self._key_of(skill))
        return (
            group is not None
            and group.is_warm(skill)
            and group.variables == self._passed | skill.manifest.execute.environment(secrets)
        )

    async def acquire(self, skill: SkillVersion, secrets: dict[str, str]) -> Runner:
        """A runner ready for a job. It never waits for another to come free: nested calls would deadlock."""
        if self._resources.watchdog.gone.done():
            raise WorkerFault("its watchdog has ended, so no runner can start")
        try:
            member = await self._take(self._group_of(skill, secrets), skill)
        except (OSError, RuntimeError, MemoryError) as error:  # RuntimeError: no thread can be started
            cause = error.strerror if isinstance(error, OSError) else repr(error)
            raise WorkerFault(f"it could not start a runner ({cause})") from error
        member.serves, member.since = skill.id, time.monotonic()
        runner = Runner(member.process, skill, self._settings, partial(self._hand_back, member))
        self._lent[runner] = member
        return runner

    async def lost_its_files(self, runner: Runner) -> bool:
        """Whether the cache was damaged under a runner. If so, the next call of its skill rebuilds it."""
        group = self._lent[runner].group
        if await group.is_intact():
            return False
        self._drop(group)
        return True

    async def prune_cache(self) -> None:
        with suppress(OSError, RuntimeError):  # the worker's health check reports such trouble
            await asyncio.to_thread(self._resources.cache.prune)

    def secrets(self, skill: SkillVersion) -> dict[str, str]:
        return read_secrets(skill.manifest.execute, self._settings.secrets_dir) | self._passwords

    async def broken(self) -> None:
        """Returns if the watchdog dies. Every runner is dead by then, and no more can start."""
        await asyncio.shield(self._resources.watchdog.gone)

    async def measure(self) -> None:
        """Updates `memory_used`, each process's size, and what each version's calls are expected to need."""
        began, served = time.monotonic(), {member for member in self._members if member.has_served}
        due = {each for each in self._members if each.measured_at <= each.since or self._is_busy(each)}
        unchanged = sorted(self._members - due, key=lambda member: member.measured_at)
        due.update(unchanged[:_MEASURED_IN_TURN])
        pids, known = ({each.process.pid for each in some} for some in (due, unchanged[_MEASURED_IN_TURN:]))
        rest, found = await asyncio.to_thread(usage.measure, self._scanner, pids, known)
        after_a_call, in_mid_call = defaultdict(list), defaultdict(list)
        for member in due & self._members:
            member.size, peak = found.get(member.process.pid, (0, 0))
            member.peak, member.measured_at = max(member.peak, peak), began
            self._recount(member)
            if member.serves is None or not peak:
                continue
            if member in served:
                after_a_call[member.serves].append(member.peak)
            elif began - member.since >= _GROWN_AFTER_SECONDS:
                in_mid_call[member.serves].append(member.peak)
        self.memory_used = rest + sum(member.size for member in self._members)
        for version_id, peaks in in_mid_call.items():
            self._expected[version_id] = max(self._expected.get(version_id, 0), int(fmean(peaks)))
        for version_id, peaks in after_a_call.items():
            self._expected[version_id] = int(fmean(peaks))
        self._most_expected = max([_FIRST_GUESS_BYTES, *self._expected.values()])

    def expected_bytes(self, version_id: int | None) -> int:
        """What the runner of one call is likely to hold at its peak. With no version, the most of any."""
        if version_id is None:
            return self._most_expected
        return self._expected.get(version_id, _FIRST_GUESS_BYTES)

    def bytes_of(self, runner: Runner | None) -> int:
        return self._lent[runner].size if runner else 0

    def idle_bytes(self) -> int:
        return self._idle_bytes

    def evict(self, wanted_bytes: float = float("inf")) -> None:
        """Kills idle runners and templates: those on probation, and then the least recently used."""
        while self._idle and wanted_bytes > 0:
            each, before = next(iter(self._idle)), self._idle_bytes
            self._evict(each)
            wanted_bytes -= before - self._idle_bytes

    def _evict(self, each: Member | Group) -> None:
        group = each if isinstance(each, Group) else each.group
        if isinstance(each, Member):
            self._kill(each)
        if each is group or not (group.users or group.idle or group.templates):
            self._evicted[group.key] = group.since
            self._drop(group)

    def _key_of(self, skill: SkillVersion) -> Hashable:
        group = self._groups.get(key := sharing_key(skill))
        return (key, skill.manifest.execute.memory_mb) if group and group.is_too_large_for(skill) else key

    def _group_of(self, skill: SkillVersion, secrets: dict[str, str]) -> Group:
        key, variables = self._key_of(skill), self._passed | skill.manifest.execute.environment(secrets)
        if group := self._groups.get(key):
            if group.variables == variables and group.is_in_place():  # a rotated secret changes the variables
                group.is_on_probation = False
                return group
            self._drop(group)
        self.workspace.restore()
        group = self._groups[key] = Group(key, self._resources, variables, secrets, self._add)
        # When more skills are called in turn than fit, plain LRU always evicts the next one to be needed. So a group
        # that was evicted, and last called before every idle process was, is "on probation": it is evicted first.
        oldest = next((each.since for each in self._idle if not _is_on_probation(each)), 0.0)
        group.is_on_probation = self._evicted.pop(key, oldest) < oldest
        return group

    async def _take(self, group: Group, skill: SkillVersion) -> Member:
        group.users += 1
        self._set_busy(group)
        try:
            while True:
                if runner := group.idle_runner(skill):
                    if runner.process.is_alive():
                        self._set_busy(runner)
                        return runner
                    self._kill(runner)
                elif (preparing := group.preparing.get(skill.id)) and not preparing.done():
                    await asyncio.shield(preparing)
                elif group.can_fork(skill):
                    async with group.forking:
                        if not group.idle_runner(skill) and group.can_fork(skill):
                            return await self._wait_for_runner(group, skill)
                else:
                    return await self._wait_for_runner(group, skill)
        except BaseException:
            self._leave(group)
            raise

    async def _wait_for_runner(self, group: Group, skill: SkillVersion) -> Member:
        """If the caller is cancelled the start goes on, and its runner is left idle."""

        def finish(task: asyncio.Task[Member]) -> None:
            self._starting.remove(task)
            if group.preparing.get(skill.id) is task:
                del group.preparing[skill.id]

        def put_back(task: asyncio.Task[Member]) -> None:
            if task.cancelled() or task.exception():
                self._leave(group)
            else:
                self._hand_back(task.result(), True)

        self._starting.add(task := asyncio.create_task(self._make_runner(group, skill)))
        task.add_done_callback(finish)
        if group.needs_preparing(skill):
            group.preparing[skill.id] = task
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            group.users += 1
            task.add_done_callback(put_back)
            raise

    async def _make_runner(self, group: Group, skill: SkillVersion) -> Member:
        await group.wait_for_other_skills()
        if borrowed := group.runner_to_import_into(skill):
            self._set_busy(borrowed)
        try:
            runner = await group.make_ready(skill, borrowed)
        except (LoadFailed, OSError):
            group.failed.add(skill.id)
            if await group.is_intact():
                raise
            self._drop(group)
            raise WorkerFault(CACHE_DAMAGED) from None
        group.failed.discard(skill.id)
        return runner

    def _add(self, member: Member) -> None:
        self._members.add(member)
        member.size = _NEW_PROCESS_BYTES
        self.memory_used += member.size
        member.process.exited.add_done_callback(lambda _: self._kill(member))

    def _hand_back(self, runner: Member, reusable: bool) -> None:
        group = runner.group
        group.peak = max(group.peak, runner.process.peak) if reusable else group.peak
        if reusable and self._groups.get(group.key) is group and runner in self._members:
            runner.since, runner.has_served = time.monotonic(), True
            group.idle.append(runner)
            self._set_idle(runner)
        else:
            self._kill(runner)
        self._leave(group)

    def _leave(self, group: Group) -> None:
        group.users -= 1
        group.since = time.monotonic()
        if group.users:
            return
        if self._groups.get(group.key) is group:
            self._set_idle(group)
        else:
            self._close(group)

    def _drop(self, group: Group) -> None:
        """Unloads a group. Its running calls go on, and its templates are killed when the last one ends."""
        if self._groups.get(group.key) is group:
            del self._groups[group.key]
            self._set_busy(group)
            while group.idle:
                self._kill(group.idle[-1])
            if not group.users:
                self._close(group)

    def _close(self, group: Group) -> None:
        for template in list(group.templates):
            self._kill(template)
        group.close()

    def _kill(self, member: Member) -> None:
        if member in self._members:
            self._members.remove(member)
            self._set_busy(member)
            member.group.templates.pop(member, None)
            member.process.kill()
            self.memory_used, member.size = max(self.memory_used - member.size, 0), 0
            self._recount(member)

    def _is_busy(self, member: Member) -> bool:
        return member not in self._idle and member.group not in self._idle

    def _set_idle(self, each: Member | Group) -> None:
        self._idle[each] = size = _size_of(each)
        self._idle_bytes += size
        if _is_on_probation(each):
            self._idle.move_to_end(each, last=False)

    def _set_busy(self, each: Member | Group) -> None:
        if each in self._idle:
            self._idle_bytes -= self._idle.pop(each)
            if isinstance(each, Member):
                each.group.idle.remove(each)

    def _recount(self, member: Member) -> None:
        for each in (member, member.group):
            if each in self._idle:
                self._idle_bytes += _size_of(each) - self._idle[each]
                self._idle[each] = _size_of(each)

    async def _expire(self) -> None:
        while True:
            await self.prune_cache()
            await asyncio.sleep(self._settings.idle_seconds / 4)
            unused_since = time.monotonic() - self._settings.idle_seconds
            for each in [each for each in self._idle if each.since <= unused_since]:
                self._evict(each)


def _size_of(each: Member | Group) -> int:
    return sum(template.size for template in each.templates) if isinstance(each, Group) else each.size


def _is_on_probation(each: Member | Group) -> bool:
    return (each if isinstance(each, Group) else each.group).is_on_probation


def _raise_descriptor_limit() -> None:
    """Each runner takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

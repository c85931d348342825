"""The pool: warm templates and idle runners, bounded in number and in age."""

import asyncio
import resource
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Self

from skillyard.errors import Code
from skillyard.registry.catalog import SkillVersion
from skillyard.settings import Settings
from skillyard_worker.isolation.child import Child
from skillyard_worker.isolation.host import Host
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.runner import Runner
from skillyard_worker.isolation.sandbox.policy import Policies
from skillyard_worker.isolation.secrets import read_secrets
from skillyard_worker.isolation.templates import Template
from skillyard_worker.isolation.watchdog.connection import Watchdog
from skillyard_worker.isolation.workspace import Workspace

# Enough for a rollout and a few pinned sessions, while a stream of publishes cannot push other skills out.
_WARM_VERSIONS_OF_A_SKILL = 4


class _Version:
    def __init__(self, host: Host, skill: SkillVersion) -> None:
        self.skill = skill
        self.loading = asyncio.create_task(Template.start(host, skill))
        self.idle: list[Child] = []
        self.users = 0
        self.used_at = time.monotonic()

    def is_broken(self) -> bool:
        if not self.loading.done():
            return False
        failed = self.loading.cancelled() or self.loading.exception()
        return bool(failed) or not self.loading.result().child.is_alive()


class Runners:
    def __init__(
        self, settings: Settings, fetch_bundle: Callable[[str], Awaitable[bytes]], *, concurrency: int
    ) -> None:
        self._settings, self._fetch_bundle = settings, fetch_bundle
        self._untrimmed = False  # versions in use were passed over, and may yet exceed the bounds
        self._max_idle = settings.warm_versions + 2 * concurrency
        # Both in order of last use, oldest first.
        self._versions: dict[int, _Version] = {}
        self._idle: dict[Child, tuple[_Version, float]] = {}

    async def __aenter__(self) -> Self:
        _raise_descriptor_limit()
        workspace = Workspace(self._settings)
        policies = Policies(self._settings, workspace.cache)
        watchdog = Watchdog(workspace.folder, workspace.lock)
        self._host = Host(self._settings, workspace, watchdog, policies, self._fetch_bundle)
        self._expiry = asyncio.create_task(self._expire())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [self._expiry, *(version.loading for version in self._versions.values())]
        for task in tasks:
            task.cancel()
        await self._host.watchdog.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._host.workspace.close()

    def is_warm(self, skill: SkillVersion) -> bool:
        """Whether `acquire` needs at most a fork."""
        version = self._versions.get(skill.id)
        if version is None or not version.loading.done() or version.is_broken():
            return False
        return bool(version.idle) or version.loading.result().preloaded

    async def acquire(self, skill: SkillVersion) -> Runner:
        """A runner ready for a job. It never waits for another to come free: nested calls would deadlock."""
        if self._host.watchdog.gone.done():
            raise LoadFailed("The worker's watchdog has ended, so no runner can start.", code=Code.CRASHED)
        version = self._versions.pop(skill.id, None)
        if version is None or version.is_broken():
            if version:
                self._evict(version)
            version = _Version(self._host, skill)
            version.loading.add_done_callback(lambda _: self._trim_versions())
        self._versions[skill.id] = version
        version.users += 1
        try:
            child = self._take_idle(version) or await (await asyncio.shield(version.loading)).fork()
        except BaseException as error:
            version.users -= 1
            if isinstance(error, OSError):
                message = f"The worker could not start a runner: {error.strerror}."
                raise LoadFailed(message, code=Code.CRASHED) from error
            raise
        return Runner(child, skill, self._settings, partial(self._hand_back, version, child))

    def secrets(self, skill: SkillVersion) -> dict[str, str]:
        return read_secrets(skill.manifest.execute, self._settings.secrets_dir)

    async def broken(self) -> None:
        """Returns if the watchdog dies. Every runner is dead by then, and no more can start."""
        await asyncio.shield(self._host.watchdog.gone)

    def _take_idle(self, version: _Version) -> Child | None:
        while version.idle:
            child = version.idle.pop()
            del self._idle[child]
            if child.is_alive():
                return child
            child.kill()
        return None

    def _hand_back(self, version: _Version, child: Child, fit: bool) -> None:
        version.users -= 1
        version.used_at = time.monotonic()
        if fit and self._versions.get(version.skill.id) is version:
            version.idle.append(child)
            self._idle[child] = version, version.used_at
        else:
            child.kill()
        if len(self._idle) > self._max_idle:
            self._retire(next(iter(self._idle)))
        if not version.users and self._untrimmed:
            self._trim_versions()

    def _trim_versions(self, unused_since: float = 0) -> None:
        names: Counter[str] = Counter()
        kept = 0
        for version in reversed(list(self._versions.values())):
            if version.users or not version.loading.done():
                continue
            crowded = (
                kept >= self._settings.warm_versions or names[version.skill.name] >= _WARM_VERSIONS_OF_A_SKILL
            )
            if crowded or version.used_at < unused_since:
                del self._versions[version.skill.id]
                self._evict(version)
            else:
                kept += 1
                names[version.skill.name] += 1
        self._untrimmed = kept < len(self._versions)

    def _evict(self, version: _Version) -> None:
        for child in list(version.idle):
            self._retire(child)
        if not version.loading.cancelled() and not version.loading.exception():
            version.loading.result().child.kill()

    def _retire(self, child: Child) -> None:
        version, _ = self._idle.pop(child)
        version.idle.remove(child)
        child.kill()

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(self._settings.idle_seconds / 4)
            cutoff = time.monotonic() - self._settings.idle_seconds
            for child in [child for child, (_, since) in self._idle.items() if since < cutoff]:
                self._retire(child)
            self._trim_versions(cutoff)


def _raise_descriptor_limit() -> None:
    """Each runner takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

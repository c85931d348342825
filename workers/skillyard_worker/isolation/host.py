"""What all of one worker's templates and runners share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from skillyard.common.settings import Settings
from skillyard_worker.isolation.cache import Build, Cache, CacheEntry
from skillyard_worker.isolation.child import Child
from skillyard_worker.isolation.sandbox.policy import Policies
from skillyard_worker.isolation.watchdog.connection import Watchdog
from skillyard_worker.isolation.workspace import Workspace


@dataclass(frozen=True)
class Host:
    settings: Settings
    workspace: Workspace
    cache: Cache
    watchdog: Watchdog
    policies: Policies
    fetch_bundle: Callable[[str], Awaitable[bytes]]
    cache_entries: list[CacheEntry] = field(default_factory=list)  # each version has a list of its own

    async def cached(self, kind: str, digest: str, build: Build) -> Path:
        """The files of a cache entry, which is kept for as long as the version is loaded."""
        self.cache_entries.append(entry := await self.cache.take(kind, digest, build))
        return entry.files

    async def new_child(self) -> Child:
        return await Child.prepare(self.watchdog, self.settings.max_log_bytes)

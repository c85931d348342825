"""What all of one worker's templates and runners share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from skillyard.settings import Settings
from skillyard_worker.isolation.child import Child
from skillyard_worker.isolation.sandbox.policy import Policies
from skillyard_worker.isolation.watchdog.connection import Watchdog
from skillyard_worker.isolation.workspace import Workspace


@dataclass(frozen=True)
class Host:
    settings: Settings
    workspace: Workspace
    watchdog: Watchdog
    policies: Policies
    fetch_bundle: Callable[[str], Awaitable[bytes]]

    async def new_child(self) -> Child:
        return await Child.prepare(self.watchdog, self.settings.max_log_bytes)

"""What every orchestrator does in the background besides reconciling. All of it is safe in several at once."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial

import structlog

from skillyard.common.periodic import repeat
from skillyard.common.settings import Settings
from skillyard.messaging.outbox import Webhook
from skillyard.monitoring.alerts.lookout import Lookout
from skillyard.monitoring.statistics import rollup
from skillyard.server.pruning import prune
from skillyard.store.database import Database

ROLL_UP_SECONDS = 2
RETENTION_SECONDS = 600

log = structlog.get_logger()


class Upkeep:
    def __init__(self, database: Database, settings: Settings) -> None:
        lookout_seconds, webhook = settings.alert_interval_seconds, Webhook.of(settings)
        self.chores: dict[str, tuple[float, Callable[[], Awaitable[None]]]] = {
            "roll_up": (ROLL_UP_SECONDS, partial(rollup.roll_up, database)),
            "drop_old_minutes": (60, partial(rollup.drop_old_minutes, database)),
            "alerts": (lookout_seconds, Lookout(database, has_webhook=webhook is not None).look),
        }
        if webhook:
            self.chores["webhook"] = (min(lookout_seconds, 2), partial(webhook.deliver, database))
        if settings.retention_days:
            age = timedelta(days=settings.retention_days)
            self.chores["retention"] = (RETENTION_SECONDS, partial(_apply_retention, database, age))

    async def run(self) -> None:
        await asyncio.gather(*(repeat(name, *chore) for name, chore in self.chores.items()))


async def _apply_retention(database: Database, age: timedelta) -> None:
    deleted = await prune(database, age)
    if any(deleted.values()):
        log.info("pruned", **deleted)

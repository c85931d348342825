"""A real worker that kills itself where a file says: python -m skillyard.testing.crashing_worker FILE QUEUES."""

import json
import os
import signal
import sys
from pathlib import Path

from skillyard.calls.effects import TryAgain
from skillyard.calls.lifecycle import Claim, Lifecycle
from skillyard.common.settings import load_settings
from skillyard.store import lookups
from skillyard.store.database import Database
from skillyard.store.records import AttemptEnd, Call, Outcome
from skillyard_worker.celery_app import run_worker

CONCURRENCY = 8


def arm(order: Path) -> None:
    """Every attempt's end passes through `conclude`: before it nothing is on record, and after it all is."""
    conclude = Lifecycle.conclude

    def die() -> None:
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)

    async def conclude_or_die(
        self: Lifecycle, claim: Claim, verdict: Outcome | TryAgain, attempt: AttemptEnd
    ) -> Call:
        try:
            skill, after_child = json.loads(order.read_bytes())
        except FileNotFoundError:
            skill = after_child = None
        if claim.call.skill == skill and after_child is None:
            die()
        call = await conclude(self, claim, verdict, attempt)
        if after_child and await _ended_children(self.database, call, skill) >= after_child:
            die()
        return call

    Lifecycle.conclude = conclude_or_die  # type: ignore[method-assign]


async def _ended_children(database: Database, child: Call, parent_skill: str) -> int:
    parent = await lookups.without_values(database, child.parent_id) if child.parent_id else None
    if parent is None or parent.skill != parent_skill:
        return 0
    return sum(one.has_ended for one in await lookups.children(database, parent))


if __name__ == "__main__":
    arm(Path(sys.argv[1]))
    run_worker(load_settings(), CONCURRENCY, sys.argv[2].split(","))

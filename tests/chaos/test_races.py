"""Interleavings that chaos runs have met, made certain."""

import asyncio
from contextlib import AsyncExitStack

from chaos.bare_engine import BareEngine
from skillyard.calls import waits
from skillyard.calls.admission import Parent
from skillyard.calls.requests import Scope
from skillyard.calls.submissions import Submission
from skillyard.common.scrubbing import Scrubber
from skillyard.sdk.statuses import Status
from skillyard.store import lookups, transitions
from skillyard.store.records import AttemptEnd, Outcome

BLOCKED = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


def test_a_child_that_ends_while_its_parent_suspends_keeps_its_result_and_wakes_it(servers, database_url):
    async def race(bare):
        engine, request = bare.engine, await bare.engine.requests.open(bare.key, Scope(), None)

        async def start(skill, parent=None):
            call = await engine.admission.admit(
                bare.key, request, Submission(skill=skill, arguments={}), parent
            )
            return await bare.take(call.id)

        parent = await start("errand")
        child = await start("charge", Parent(parent.call, parent.skill, Scrubber(), None))
        async with engine.database.transaction() as transaction:
            await waits.suspend(transaction, parent.call, [waits.ChildrenEnd(1, {child.call.id})], "")
            # Not through `conclude`, whose pipelined connection tries a failed statement once more.
            ending = asyncio.create_task(
                transitions.end(engine.database, child.call, Outcome(Status.SUCCEEDED, "1"), AttemptEnd())
            )
            while not await engine.database.fetch(BLOCKED):
                await transaction.fetch("SELECT pg_sleep(0.01)")
        return (await ending).call.status, (await lookups.get(engine.database, parent.call.id)).status

    async def main():
        async with AsyncExitStack() as opened:
            return await race(await BareEngine().open(opened, database_url, servers.create_broker()))

    assert asyncio.run(main()) == ("succeeded", "queued")

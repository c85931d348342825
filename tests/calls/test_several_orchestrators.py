"""Two orchestrators' engines and a worker's. None polls, so each knows only what it is told or asks for."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from skillyard.calls.requests import Scope
from skillyard.calls.submissions import Submission
from skillyard.common.settings import Settings
from skillyard.messaging import notifications
from skillyard.registry.publish import publish
from skillyard.sdk.statuses import Status
from skillyard.server.engine import in_background, open_engine
from skillyard.store.records import AttemptEnd, Outcome, new_id
from skillyard.store.transitions import ROOTS_ENDED
from skillyard.testing.cluster import ENCRYPTION_KEY
from support.registry import build


class Pair:
    async def open(self, opened, settings):
        self.one, self.other, self.worker = [
            await opened.enter_async_context(open_engine(settings)) for _ in "123"
        ]
        await self.publish(build("greet", effects="none"))
        self.key = await self.one.keys.authenticate(
            await self.one.keys.create("ada", ["call"], None, actor="ada")
        )
        for engine in (self.one, self.other):
            await engine.catalog.refresh()
            await opened.enter_async_context(in_background(engine.notifications.listen(ROOTS_ENDED)))
        await self.all_is_heard()
        return self

    async def publish(self, skill):
        await publish(self.one.database, self.one.settings, [skill], actor="ada")

    async def admit(self, skill="greet", scope=None, **arguments):
        request = await self.one.requests.for_scope(self.key, scope or Scope())
        return await self.one.admission.admit(self.key, request, Submission(skill=skill, arguments=arguments))

    async def finish(self, call):
        claim = await self.worker.claims.take(call.id, "worker", warm_up=None)
        await self.worker.lifecycle.conclude(claim, Outcome(Status.SUCCEEDED, "7"), AttemptEnd())

    async def all_is_heard(self):
        """Notifications arrive in order."""
        name = new_id()
        while not all(engine.notifications.latest(name) for engine in (self.one, self.other)):
            await self.one.database.fetch(f"NOTIFY {ROOTS_ENDED}, '{name}last'")
            await asyncio.sleep(0.01)


@pytest.fixture
def run(servers, database_url, monkeypatch):
    monkeypatch.setattr(notifications, "POLL_SECONDS", 3600)
    settings = Settings(
        encryption_key=ENCRYPTION_KEY, database_url=database_url, broker_url=servers.create_broker()
    )

    async def run(test):
        async with AsyncExitStack() as opened, asyncio.timeout(60):
            await test(await Pair().open(opened, settings))

    return lambda test: asyncio.run(run(test))


def test_only_the_orchestrator_that_admitted_a_call_hears_of_its_end(run):
    async def test(pair):
        call = await pair.admit()
        ended, _ = await asyncio.gather(pair.one.notifications.wait(call, 3600), pair.finish(call))
        await pair.all_is_heard()
        assert ended.result == "7"
        assert not pair.other.notifications.latest(call.id)

    run(test)


def test_another_that_waits_for_it_hears_too(run):
    async def test(pair):
        call = await pair.admit()
        waits = asyncio.gather(*(engine.notifications.wait(call, 3600) for engine in (pair.one, pair.other)))
        while await pair.one.database.fetch("SELECT 1 FROM calls WHERE listener IS NOT NULL"):
            await asyncio.sleep(0.01)
        await pair.finish(call)
        assert [ended.result for ended in await waits] == ["7", "7"]

    run(test)


def test_an_end_just_before_another_begins_to_wait_is_not_missed(run):
    async def test(pair):
        await pair.finish(call := await pair.admit())
        await pair.all_is_heard()
        assert (await pair.other.notifications.wait(call, 3600)).result == "7"

    run(test)


def test_a_call_is_not_refused_for_want_of_a_publish_that_has_just_happened(run):
    async def test(pair):
        request = await pair.one.requests.open(pair.key, Scope(), None)
        await pair.publish(build("wave", effects="none"))
        assert (await pair.admit("wave")).status == "queued"

        schema = {"type": "object", "properties": {"name": {"type": "string"}}}
        assert (await pair.admit(name="Ada")).error.code == "invalid_arguments"
        await pair.publish(build("greet", version="1.1.0", effects="none", input_schema=schema))
        assert (await pair.admit(name="Ada")).version == "1.1.0"

        await pair.publish(build("pay", effects="once"))
        assert not (await pair.admit("skillyard_run_code", code="await pay()")).read_only

        # A request that was opened before keeps its versions.
        assert (await pair.admit("wave", Scope(request_id=request.id))).error.code == "unknown_skill"

    run(test)


def test_a_second_look_is_not_counted_against_a_window(run):
    async def test(pair):
        request = await pair.one.requests.for_scope(pair.key, Scope())
        request.window = b"an MCP client"
        await pair.publish(build("wave", effects="none"))
        call = await pair.one.admission.admit(pair.key, request, Submission(skill="wave", arguments={}))
        assert (call.status, len(await pair.one.database.fetch("SELECT 1 FROM recent_uses"))) == ("queued", 1)

    run(test)

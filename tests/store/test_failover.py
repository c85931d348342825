"""Every part gets over a read-only spell and the promotion of a standby by itself."""

import asyncio

import pytest

from skillyard.common.settings import Settings
from skillyard.errors import Unavailable
from skillyard.messaging import notifications
from skillyard.monitoring.doctor import diagnose
from skillyard.store import database as pool
from skillyard.store.database import Database, until_available
from skillyard.store.records import new_id
from skillyard.testing.cluster import ENCRYPTION_KEY, Cluster, Servers, wait_until
from support.calls import ended, start
from support.forms import slow
from support.postgres import Standby, administer, at
from support.skills import write_skill
from support.traffic import Traffic, write_pack

LISTENERS = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN %'"
LONG = {"timeout_seconds": 600}


def failures(cluster):
    settings = Settings(
        database_url=cluster.database_url,
        broker_url=cluster.broker_url,
        url=cluster.url,
        encryption_key=ENCRYPTION_KEY,
    )
    return {check.name: check.detail for check in diagnose(settings) if check.state == "failed"}


def test_calls_go_on_after_a_read_only_spell_and_after_a_promotion(tmp_path, ledger):
    with Servers(tmp_path / "primary") as servers, Standby(servers.postgres, tmp_path / "standby") as standby:
        primary = servers.postgres
        # The standby comes first, so a connection to the first host that answers would be read-only.
        url = at(servers.create_database(), standby, primary)
        with Cluster(servers, tmp_path, database_url=url, env={"SKILLYARD_LEASE_SECONDS": "60"}) as cluster:
            pack = write_pack(tmp_path / "skills", ledger)
            write_skill(pack, "slow", ledger.code(then="wait_for('gate')"), execute=ledger.access | LONG)
            parts, http = [cluster.start_orchestrator(skills=pack), cluster.start_worker()], cluster.http()
            slow = start(http, "slow")

            def assert_refused():
                wait_until(lambda: http.get("/readyz").status_code == 503)
                assert http.post("/v1/calls", json={"skill": "order", "arguments": {}}).status_code == 503
                assert "postgres" in failures(cluster)

            with Traffic(cluster, [cluster.url], clients=2) as traffic:
                traffic.go_on(4)
                read_only = "SET default_transaction_read_only ="
                administer(primary.url(), f"ALTER SYSTEM {read_only} on", "SELECT pg_reload_conf()")
                wait_until(lambda: 503 in traffic.replies or http.get("/readyz").status_code == 503)
                assert "read-only" in failures(cluster)["postgres"]
                administer(primary.url(), f"ALTER SYSTEM {read_only} off", "SELECT pg_reload_conf()")
                traffic.go_on(4)

                primary.kill()
                assert_refused()
                standby.promote()
                traffic.go_on(6)
            traffic.check(ledger)
            ledger.open("gate")
            assert (ended(http, slow)["status"], ended(http, slow)["attempts"]) == ("succeeded", 1)
            wait_until(lambda: len(cluster.sql(LISTENERS)) == 2)
            wait_until(lambda: not failures(cluster))
            assert all(part.is_running and "Traceback" not in part.log() for part in parts)


@slow
def test_a_primary_that_freezes_is_left_by_the_pool_and_the_listener(tmp_path, monkeypatch):
    """Its connections stay open, and its kernel answers keepalives."""
    monkeypatch.setattr(notifications, "HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(pool, "STATEMENT_SECONDS", 2)

    async def run(url, primary, standby):
        async with Database(url, connections=4) as database:
            news, name = notifications.Notifications(database), new_id()
            listening = asyncio.create_task(news.listen("news"))

            async def until_heard(word):
                while news.latest(name) != word:
                    await until_available(lambda: database.fetch(f"NOTIFY news, '{name}{word}'"))
                    await asyncio.sleep(0.05)

            await asyncio.gather(
                until_heard("before"), *(database.fetch("SELECT pg_sleep(0.5)") for _ in "123")
            )
            primary.freeze()
            standby.promote()
            with pytest.raises(Unavailable):
                await database.fetch("SELECT")
            await until_heard("after")
            listening.cancel()

    with Servers(tmp_path / "primary") as servers, Standby(servers.postgres, tmp_path / "standby") as standby:
        url = at(servers.postgres.url(), servers.postgres, standby)
        asyncio.run(asyncio.wait_for(run(url, servers.postgres, standby), 90))
        servers.postgres.kill()

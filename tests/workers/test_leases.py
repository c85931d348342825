"""A healthy worker keeps its calls, whatever their skills keep busy."""

import time

import psutil
import psycopg
import pytest

from skillyard.testing.cluster import wait_until
from support.calls import Skills, ended, outcome, start, submit, until_past

LEASE = 2

REMEMBERS = """
    import asyncio, os

    async def run(ctx, gate):
        async def branch(name):
            while not os.path.exists(gate):
                await ctx.memory.set(name, 1)
                await asyncio.sleep(0.005)
        await asyncio.gather(*map(branch, "abcd"))
"""


@pytest.fixture(scope="module")
def settings():
    return {"SKILLYARD_LEASE_SECONDS": str(LEASE), "SKILLYARD_DATABASE_CONNECTIONS": "3"}


@pytest.fixture(scope="module", autouse=True)
def worker(cluster):
    return cluster.start_worker(concurrency=8)


def test_no_locked_row_full_pool_or_slow_fork_costs_a_lease(cluster, worker, http, ledger, tmp_path):
    with Skills(cluster, tmp_path) as skills:
        skills.add("remembers", REMEMBERS, effects="once", execute=ledger.access)
        skills.add("waits", ledger.code("waits", then="wait_for('go')"), execute=ledger.access)
        code = ledger.code("forked", then="if arguments:\n    wait_for('go')\nreturn os.getppid()")
        skills.add("forked", code, effects="once", execute=ledger.access)
    template = psutil.Process(submit(http, "forked")["result"])
    gate = {"gate": str(ledger.folder / "go")}
    calls = [start(http, "remembers", gate, user_id=user) for user in ("ann", "bob")]
    calls += [start(http, "waits"), start(http, "forked", {"takes": "the idle runner"})]
    wait_until(lambda: len(ledger.lines()) == 3 and len(cluster.sql("SELECT 1 FROM memories")) == 8)
    template.suspend()
    calls.append(start(http, "forked"))
    wait_until(lambda: len(cluster.sql("SELECT 1 FROM calls WHERE status = 'running'")) == 5)

    # The two that remember now wait with their own rows locked, and with the whole of the worker's pool.
    with psycopg.connect(cluster.database_url) as connection:
        connection.execute("LOCK skillyard.memories")
        until_past(time.monotonic() + 1.75 * LEASE)
    template.resume()
    ledger.open("go")

    assert [(*outcome(now := ended(http, call)), now["attempts"]) for call in calls] == [
        ("succeeded", None, 1)
    ] * 5
    assert "lease_expired" not in cluster.parts[0].log()
    port = cluster.servers.postgres.port
    to_postgres = [c for c in psutil.Process(worker.pid).net_connections() if c.raddr[1:] == (port,)]
    assert 0 < len(to_postgres) <= 3 + 2


def test_a_live_worker_does_not_keep_a_call_that_it_knows_nothing_of(cluster, http, tmp_path):
    with Skills(cluster, tmp_path) as skills:
        skills.add("orphan", "def run(ctx): pass", effects="once", execute={"queue": "nowhere"})
    call = start(http, "orphan")
    sql = """
        UPDATE calls SET status = 'running', claims = 1, attempts = 1, code_started = true, claimed_at = now(),
            lease_until = now(), worker = (SELECT name FROM workers) WHERE id = %s"""
    cluster.sql(sql, [call["id"]])
    assert outcome(ended(http, call)) == ("outcome_unknown", "worker_lost")

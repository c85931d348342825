"""The doctor names each thing that is wrong and its remedy, and no password."""

import socket

from skillyard.common.settings import Settings
from skillyard.monitoring.doctor import Check, diagnose, diagnose_own_worker
from skillyard.stack.ports import free_port


def findings(tmp_path, **settings):
    checks = diagnose(Settings(**{"home": tmp_path, "url": None, "webhook_url": None, **settings}))
    return {check.name: (check.state, check.detail) for check in checks}


def test_each_unreachable_part_is_named(tmp_path):
    nowhere = f"127.0.0.1:{free_port()}"
    found = findings(
        tmp_path,
        database_url=f"postgresql://me:hunter2@{nowhere}/x",
        broker_url=f"redis://:hunter2@{nowhere}/0",
        url=f"http://{nowhere}",
        webhook_url=f"http://{nowhere}/hunter2",
    )
    remedies = {"postgres": "DATABASE_URL", "redis": "BROKER_URL", "api": "URL", "webhook": "WEBHOOK_SECRET"}
    for name, setting in remedies.items():
        assert found[name][0] == "failed" and f"SKILLYARD_{setting}" in found[name][1]
    assert "hunter2" not in str(found)


def test_an_old_schema_fails_and_says_what_to_run(servers, tmp_path):
    url = servers.create_database(migrated=False)
    found = findings(tmp_path, database_url=url, broker_url=servers.create_broker())
    assert {name: state for name, (state, _) in found.items()} == {
        "postgres": "ok",
        "schema": "failed",
        "redis": "ok",
    }
    assert "skillyard migrate" in found["schema"][1]


def test_a_paused_worker_fails_the_doctor_with_its_reason_but_is_still_alive(make_cluster):
    cluster, name = make_cluster(), f"worker-1@{socket.gethostname()}"
    cluster.sql(
        """INSERT INTO workers (name, queues, slots, busy, unenforced, alive_until, paused_for)
        VALUES (%s, '{default}', 1, 0, '{}', now() + interval '1 hour', 'Its disk is full.')""",
        [name],
    )
    settings = Settings(database_url=cluster.database_url, broker_url=cluster.broker_url)
    assert Check("worker", "failed", f"{name} takes no calls: Its disk is full.") in diagnose(settings)
    assert [check.state for check in diagnose_own_worker(settings)] == ["ok", "warning"]

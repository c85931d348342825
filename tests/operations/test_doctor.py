"""The doctor names each thing that is wrong and its remedy, and no password."""

from skillyard.operations.doctor import diagnose
from skillyard.settings import Settings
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

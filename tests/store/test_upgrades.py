"""Parts go on through a migration and beside the next release, and drain when the schema has left them behind."""

import asyncio
import json

import pytest

from skillyard.errors import Unavailable
from skillyard.store.database import Database
from skillyard.store.pipeline import PipelinedConnection
from skillyard.testing.cluster import wait_until
from support.calls import ended, outcome, start, submit
from support.forms import slow
from support.postgres import administer, at
from support.skills import write_skill
from support.traffic import Traffic, write_pack
from support.upgrades import WIDEN_EVERYTHING, NextRelease


def test_a_new_column_fails_no_statement_and_a_new_type_only_one(servers, database_url):
    url = at(database_url, servers.postgres)

    async def run():
        async with Database(url, connections=1) as database, PipelinedConnection(database) as pipeline:
            while (await pipeline.fetch_one("SHOW enable_seqscan"))["enable_seqscan"] == "on":
                pass
            for columns in (5, 6):
                for _ in range(3):
                    for queries in (database, pipeline):
                        row = await queries.fetch_one(
                            "SELECT i.*, (SELECT count(*) FROM calls) FROM installation i"
                        )
                        assert len(row) >= columns
                    await database.fetch("SELECT public_url FROM installation")
                administer(url, f"ALTER TABLE skillyard.installation ADD x{columns} int")
            administer(url, "ALTER TABLE skillyard.installation ALTER public_url TYPE varchar(99)")
            with pytest.raises(Unavailable, match="schema has just changed"):
                await database.fetch("SELECT public_url FROM installation")
            await database.fetch("SELECT public_url FROM installation")

    asyncio.run(run())


def test_running_parts_meet_a_wider_schema_newer_skills_and_at_last_a_schema_too_new(
    make_cluster, tmp_path, ledger
):
    cluster = make_cluster()
    pack, http = write_pack(tmp_path / "skills", ledger), cluster.http()
    write_skill(pack, "slow", ledger.code(then="wait_for('gate')"), execute=ledger.access)
    orchestrator, worker = cluster.start_orchestrator(skills=pack), cluster.start_worker()
    with Traffic(cluster, [cluster.url], clients=1) as traffic:
        traffic.go_on(6)
    cluster.sql(WIDEN_EVERYTHING)
    assert [outcome(submit(http, name, {"n": -1})) for name in ("charge", "order")] == [
        ("succeeded", None)
    ] * 2

    # Each is stored as the next release would publish it.
    changes = {
        "guarded": "features = features || '{retry, retry.trial}'",
        "compiled": """manifest = replace(manifest, '"runtime":"python"', '"runtime":"wasm"')""",
    }
    update = "UPDATE skillyard.skill_versions SET {1} WHERE skill = '{0}';"
    cluster.sql(f"""
        CREATE FUNCTION newer() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            {" ".join(update.format(*change) for change in changes.items())}
            RETURN NULL; END $$;
        CREATE TRIGGER newer AFTER INSERT ON skill_versions EXECUTE FUNCTION newer()""")
    for name in changes:
        write_skill(tmp_path / "newer", name, "def run(ctx): pass")
    write_skill(
        tmp_path / "newer",
        "parent",
        "def run(ctx): ctx.call('guarded')",
        uses=["guarded"],
        retry={"attempts": 1},
    )
    cluster.publish(tmp_path / "newer")
    for name, feature in {"guarded": "`retry.trial`", "compiled": "the runtime wasm"}.items():
        reply = http.post("/v1/calls", json={"skill": name, "arguments": {}})
        assert reply.status_code == 503 and feature in reply.text
    assert "needs a newer Skillyard" in submit(http, "parent")["error"]["message"]
    assert http.get("/v1/skills").status_code == 200

    slow = start(http, "slow")
    state = f"SELECT status FROM calls WHERE id = '{slow['id']}'"
    wait_until(lambda: cluster.sql(state) == [{"status": "running"}])
    cluster.sql("UPDATE public.skillyard_migrations SET version_num = '9999'")
    wait_until(lambda: "schema_too_new" in worker.log())
    assert orchestrator.wait(30) == 1 and worker.is_running
    ledger.open("gate")
    assert worker.wait(30) == 1 and cluster.sql(state) == [{"status": "succeeded"}]
    for part in (orchestrator, worker):
        assert "error: The database's schema (9999) is newer" in part.log() and "Traceback" not in part.log()


@slow
def test_a_rolling_restart_across_a_migration_under_load(make_cluster, tmp_path, ledger):
    cluster, release = make_cluster(), NextRelease(tmp_path / "next")
    orchestrators = [cluster.start_orchestrator(), cluster.start_orchestrator()]
    workers, http = [cluster.start_worker(), cluster.start_worker()], cluster.http()
    cluster.publish(write_pack(tmp_path / "skills", ledger))

    def upgrade_warnings():
        checks = json.loads(cluster.cli("doctor", "--json").stdout)["checks"]
        return [check["detail"] for check in checks if check["name"] == "upgrade"]

    with Traffic(cluster, [one.url for one in orchestrators], clients=8) as traffic:
        traffic.go_on(50)
        release.migrate(cluster)
        traffic.go_on(50)
        assert "than the schema: 2" in upgrade_warnings()[0]

        # A skill that only the next release can run waits for one of its workers.
        release.replace(orchestrators[0])
        cluster.publish(write_skill(tmp_path, "novel", "def run(ctx): pass", trial=True), env=release.env)
        novel = start(http, "novel")
        wait_until(lambda: any("skill_too_new" in worker.log() for worker in workers))
        release.roll_out(cluster, [*workers, orchestrators[1]], between=lambda: traffic.go_on(50))
    traffic.check(ledger)
    assert 503 not in traffic.replies
    assert (ended(http, novel)["status"], ended(http, novel)["attempts"]) == ("succeeded", 1)
    assert upgrade_warnings() == [] and cluster.sql(
        "SELECT 1 FROM pg_indexes WHERE indexname = 'calls_trial'"
    )
    assert not any("Traceback" in part.log() for part in cluster.parts)
    print(f"{len(traffic.ended)} calls")

"""A backup restores whole into a new home, and repeats no effect."""

import stat
import subprocess
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx2
import psycopg
import pytest

from skillyard.common.settings import Settings
from skillyard.stack.binaries import POSTGRES_MAJOR
from skillyard.stack.local import LocalStack
from skillyard.stack.maintenance import client_programs
from skillyard.stack.parts import SKILLYARD
from skillyard.stack.servers import Postgres
from skillyard.testing.cluster import Cluster, wait_until
from skillyard_worker.isolation.preflight import can_confine
from support.calls import Ledger, Skills, ended, outcome, start, submit

# Their rows come and go by themselves.
PASSING = ("workers", "endings", "tallies", "counters", "alerts", "embeddings")


def contents(url):
    with psycopg.connect(url) as connection:
        names = connection.execute(
            """
            SELECT table_schema || '.' || table_name FROM information_schema.tables
            WHERE table_schema IN ('skillyard', 'history', 'public') AND table_name <> ALL(%s)
                AND table_name NOT LIKE '%%tallies'""",
            [list(PASSING)],
        ).fetchall()
        return {name: sorted(connection.execute(f"SELECT t::text FROM {name} t")) for (name,) in names}


@pytest.fixture(scope="module")
def saved(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backups")
    ledger = Ledger(folder / "ledger")
    with Cluster(servers, folder, env={"SKILLYARD_EMBEDDING_MODEL": "none"}) as cluster:
        orchestrator, worker, http = cluster.start_orchestrator(), cluster.start_worker(), cluster.http()
        with Skills(cluster, folder) as skills:
            for name, more in (("send", {}), ("refund", {"approval": True})):
                skills.add(
                    name, ledger.code("{arguments['n']}"), effects="once", execute=ledger.access, **more
                )
            skills.add("book", "def run(ctx): pass", effects="once", execute={"connections": {"diary": []}})
        urls = {"authorize_url": "https://diary.example/a", "token_url": "https://diary.example/t"}
        http.put("/v1/providers/diary", json={**urls, "client_id": "shop"}).raise_for_status()
        calls = {"sent": submit(http, "send", {"n": "sent", "text": "\0 雨"}, idempotency_key="first")}
        calls["unconnected"] = submit(http, "book", user_id="ann")
        calls["upload"] = cluster.client().upload(b"\0kept\xff")
        for name, days in (("due", 1), ("later", 2)):
            calls[name] = start(http, "send", {"n": name}, run_at=str(datetime.now(UTC) + timedelta(days)))
        cluster.client().set_schedule("yearly", "@yearly", "send", {"n": "yearly"})
        worker.stop()
        calls |= {
            "queued": start(http, "send", {"n": "queued"}),
            "asked": start(http, "refund", {"n": "asked"}),
        }
        orchestrator.stop()
        cluster.sql("UPDATE waits SET due_at = now() WHERE call_id = %s", [calls["due"]["id"]])
        cluster.sql("UPDATE schedules SET next_at = now()")
        done = cluster.cli("backup", folder / "saved.dump")
        assert done.returncode == 0, done.stderr
        yield SimpleNamespace(cluster=cluster, file=folder / "saved.dump", ledger=ledger, **calls)


def in_home(saved, home, *arguments):
    return saved.cluster.cli(
        *arguments, "--home", home, env={"SKILLYARD_DATABASE_URL": "", "SKILLYARD_ENCRYPTION_KEY": ""}
    )


def test_a_new_home_goes_on_with_the_old_keys_code_and_history(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(Postgres, "major", POSTGRES_MAJOR)  # A home has this one, whatever the tests run on.
    done = in_home(saved, tmp_path, "restore", saved.file)
    assert "will not run again: 3." in done.stdout and "decided since: 1." in done.stdout, done.stderr
    settings = Settings(
        home=tmp_path, embedding_model="none", database_url=None, broker_url=None, sandbox=can_confine()
    )
    with (
        LocalStack(settings) as stack,
        httpx2.Client(base_url=stack.addresses["url"], trust_env=False, timeout=90) as http,
    ):
        http.headers["Authorization"] = f"Bearer {saved.cluster.api_key}"
        assert submit(http, "send", saved.sent["arguments"], idempotency_key="first") == saved.sent
        assert outcome(ended(http, saved.queued)) == ("outcome_unknown", "deadline_exceeded")
        assert outcome(ended(http, saved.unconnected)) == ("outcome_unknown", "deadline_exceeded")
        assert outcome(ended(http, saved.due)) == ("outcome_unknown", "deadline_exceeded")
        assert http.get(f"/v1/calls/{saved.later['id']}").json()["status"] == "waiting"
        wait_until(lambda: "-01-01T00:00:00" in http.get("/v1/schedules/yearly").json()["next_at"])
        assert http.get("/v1/schedules/yearly").json()["last_status"] == "skipped"
        http.post(f"/v1/calls/{saved.asked['id']}/approve").raise_for_status()
        assert outcome(ended(http, saved.asked)) == ("succeeded", None)
        assert saved.ledger.lines() == ["sent", "asked"]
        assert http.get(f"/v1/files/{saved.upload.id}/content").content == b"\0kept\xff"
        assert 'skillyard_calls_total{outcome="succeeded",skill="send"} 1.0' in http.get("/metrics").text
        assert in_home(saved, tmp_path, "backup", tmp_path / "running.dump").returncode == 0
    assert in_home(saved, tmp_path, "backup", tmp_path / "stopped.dump").returncode == 0
    assert in_home(saved, tmp_path, "rotate-key").returncode == 0
    assert (tmp_path / "stack/encryption-key").read_text().split(",")[1] == stack.addresses["encryption_key"]
    assert stat.S_IMODE((tmp_path / "stopped.dump").stat().st_mode) == 0o600


def test_with_resume_every_row_is_as_it_was_and_a_cut_file_restores_nothing(saved, servers):
    url, whole = servers.create_database(migrated=False), saved.file.read_bytes()

    def restore(content):
        env = saved.cluster.env | {"SKILLYARD_DATABASE_URL": url}
        return subprocess.run(
            [*SKILLYARD, "restore", "-", "--resume"], input=content, env=env, capture_output=True
        )

    assert b"Nothing was changed" in restore(whole[: len(whole) // 2]).stderr
    assert contents(url) == {}
    assert restore(whole).returncode == 0
    restored = contents(url)
    saved.cluster.sql("UPDATE installation SET key_check = NULL")  # nothing is encrypted, so any key will do
    assert restored == contents(saved.cluster.database_url) and len(restored["history.calls"]) == 6
    assert b"a restore replaces nothing" in restore(whole).stderr


def test_a_backup_needs_no_lz4_and_a_restore_uses_it_where_it_can(saved, servers):
    def compressed(url):
        with psycopg.connect(url) as connection:
            sql = "SELECT attrelid::regclass::text, attname FROM pg_attribute WHERE attcompression = 'l'"
            return sorted(connection.execute(sql))

    url = servers.create_database(migrated=False)
    script = subprocess.check_output([client_programs(url) / "pg_restore", "--file=-", saved.file])
    assert b"SET COMPRESSION" not in script
    assert saved.cluster.cli("restore", saved.file, env={"SKILLYARD_DATABASE_URL": url}).returncode == 0
    [methods] = saved.cluster.sql("SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'")
    assert compressed(url) == compressed(saved.cluster.database_url)
    assert bool(compressed(url)) == ("lz4" in methods["enumvals"])


def test_a_backup_overwrites_nothing_and_makes_up_no_home(saved, tmp_path):
    assert "exists already" in saved.cluster.cli("backup", saved.file).stderr
    assert "There is no database in" in in_home(saved, tmp_path / "typo", "backup", tmp_path / "new").stderr
    assert list(tmp_path.iterdir()) == []

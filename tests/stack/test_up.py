"""`skillyard up`, driven from outside as a person would."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx2
import psutil
import psycopg
import pytest

from skillyard import Client
from skillyard.stack.parts import Command
from skillyard.testing.cluster import wait_until
from skillyard_worker.isolation.preflight import can_confine
from support.console import Visitor
from support.forks import run_command
from support.forms import slow
from support.processes import descendants, survivors, taken_port
from support.skills import write_skill

WAITS_FOR_A_FILE = """
    import pathlib, time
    def run(ctx, folder):
        pathlib.Path(folder, "started").touch()
        while not pathlib.Path(folder, "go").exists():
            time.sleep(0.02)
        return "finished"
"""


class Up(Command):
    def is_ready(self):
        return "Skillyard is ready" in self.log_since_start()


class Terminal:
    """A home with a space in its name, two skills, and none of the developer's settings."""

    def __init__(self, folder):
        self.folder, self.skills, self.shared = folder, folder / "my skills", folder / "shared"
        self.home = folder / "my home"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("SKILLYARD_", "OTEL_"))}
        self.env["SKILLYARD_HOME"] = str(self.home)
        self.env["SKILLYARD_SANDBOX"] = str(can_confine())
        self.cleanup = ExitStack()
        self.shared.mkdir()
        write_skill(self.skills, "echo", "def run(ctx, text): return text")
        write_skill(self.skills, "waits", WAITS_FOR_A_FILE, execute={"write_paths": [str(self.shared)]})

    def up(self, *options, **env):
        up = Up("up", self.folder, self.env | env, ["up", "--port", "0", "--skills", self.skills, *options])
        self.cleanup.callback(up.kill)
        return up.start()

    def run(self, *arguments, **env):
        return run_command(*arguments, env=self.env | env)

    def refusal(self, *arguments, **env):
        done = self.run(*arguments, **env)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    def addresses(self):
        return json.loads(self.run("env", "--json").stdout)

    def client(self):
        addresses = json.loads((self.home / "addresses.json").read_text())
        return self.cleanup.enter_context(Client(addresses["url"], addresses["api_key"]))

    def start_waiting_call(self, client):
        call = client.submit("waits", {"folder": str(self.shared)})
        wait_until((self.shared / "started").exists)
        return call


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path)
    with terminal.cleanup:
        yield terminal


def answers(url):
    try:
        return httpx2.get(url, trust_env=False, verify=False).is_success
    except httpx2.TransportError:
        return False


def test_up_serves_restarts_every_dead_part_and_drains_before_it_stops(terminal):
    up = terminal.up()
    addresses, client = terminal.addresses(), terminal.client()
    assert list(addresses) == ["url", "api_key", "database_url", "broker_url", "flower_url", "encryption_key"]
    assert client.call("echo", text="你好") == "你好"
    token = up.log().partition(f"{addresses['url']}/console/sign-in#")[2].split()[0]
    with Visitor(addresses["url"]) as visitor:
        assert [visitor.submit("/console/sign-in", link=token).status_code for _ in range(2)] == [200, 401]
    assert f"already running in {terminal.home} (process {up.pid})" in terminal.refusal("up", "--port", "0")
    secrets = [addresses["api_key"], *filter(None, (urlsplit(url).password for url in addresses.values()))]
    shown = up.log() + " ".join(word for each in descendants(up.pid) for word in each.cmdline())
    assert len(secrets) == 4 and not [secret for secret in secrets if secret in shown]

    parts = psutil.Process(up.pid).children()
    assert len(parts) == 5
    everything = descendants(up.pid)
    for part in parts:
        part.kill()
    wait_until(lambda: not survivors(parts))
    wait_until(lambda: answers(f"{addresses['url']}/readyz") and answers(addresses["flower_url"]), timeout=90)
    assert client.call("echo", text="again") == "again"

    call = terminal.start_waiting_call(client)
    everything += descendants(up.pid)
    up.terminate()
    wait_until(lambda: "Stopping" in up.log())
    (terminal.shared / "go").touch()
    assert up.wait(60) == 0
    assert survivors(everything) == []
    assert "No stack is running" in terminal.refusal("env")

    terminal.up("--workers", "0")
    assert terminal.addresses() == addresses
    assert terminal.client().get(call.id).result == "finished"


def test_after_kill_9_nothing_is_left_and_the_next_up_has_the_data(terminal):
    up = terminal.up()
    before, exports = terminal.addresses(), terminal.run("env").stdout
    call = terminal.client().submit("echo", {"text": "kept"}, wait=60)
    terminal.start_waiting_call(terminal.client())
    everything = descendants(up.pid)
    up.kill()
    assert "No stack is running" in terminal.refusal("env")
    wait_until(lambda: not survivors(everything))

    # In a shell that has the old exports, while a stranger has the old port of Postgres.
    script = f"{exports}\nexec \"$0\" -c 'import json, os; print(json.dumps(dict(os.environ)))'"
    exported = json.loads(subprocess.check_output(["sh", "-c", script, sys.executable], env=terminal.env))
    assert {name: exported[f"SKILLYARD_{name.upper()}"] for name in before} == before
    with taken_port(urlsplit(before["database_url"]).port):
        terminal.up("--workers", "0", **exported)

    after = terminal.addresses()
    assert [name for name in before if before[name] != after[name]] == ["database_url"]
    assert terminal.client().get(call.id).result == "kept"


@slow
def test_given_servers_are_used_nothing_is_downloaded_and_a_second_ctrl_c_hurries(terminal, servers):
    database_url, broker_url = servers.create_database(migrated=False), servers.create_broker()
    cache = terminal.folder / "cache"
    up = terminal.up(
        SKILLYARD_DATABASE_URL=database_url, SKILLYARD_BROKER_URL=broker_url, XDG_CACHE_HOME=str(cache)
    )
    terminal.start_waiting_call(terminal.client())
    assert not any(cache.glob("skillyard/servers*"))
    assert len(psutil.Process(up.pid).children()) == 3

    everything = descendants(up.pid)
    wait_until(lambda: up.send(signal.SIGINT) or up.wait(0.5) is not None)
    assert survivors(everything) == []
    with psycopg.connect(database_url) as connection:
        # Had it waited, the call would have run into its timeout.
        assert connection.execute("SELECT error_code FROM history.attempts").fetchall() == [(None,)]


def test_a_skill_that_does_not_publish_stops_the_start_with_its_problem(terminal, database_url, servers):
    (terminal.skills / "echo" / "skill.yaml").write_text("name: echo\ndescripton: misspelt\n")
    given = {"SKILLYARD_DATABASE_URL": database_url, "SKILLYARD_BROKER_URL": servers.create_broker()}
    message = terminal.refusal("up", "--port", "0", "--workers", "0", "--skills", terminal.skills, **given)
    assert "descripton" in message
    assert not (terminal.home / "addresses.json").exists()


def test_a_taken_port_and_a_missing_folder_are_refused_before_anything_starts(terminal):
    with taken_port() as port:
        assert f"Cannot listen on port {port}" in terminal.refusal("up", "--port", str(port))
    assert "There is no nowhere" in terminal.refusal("up", "--skills", "nowhere")
    assert not (terminal.home / "stack" / "postgres").exists()


def test_a_broker_that_is_away_is_named_without_its_password(terminal, database_url):
    with taken_port(listening=False) as port:
        given = {
            "SKILLYARD_DATABASE_URL": database_url,
            "SKILLYARD_BROKER_URL": f"redis://:hush@127.0.0.1:{port}",
        }
        message = terminal.refusal("up", "--port", "0", **given)
    assert "Check SKILLYARD_BROKER_URL" in message and "hush" not in message


def test_migrate_makes_the_schema_and_is_harmless_the_second_time(terminal, servers):
    url = servers.create_database(migrated=False)
    assert [terminal.run("migrate", SKILLYARD_DATABASE_URL=url).returncode for _ in range(2)] == [0, 0]
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT count(*) FROM history.calls").fetchone() == (0,)

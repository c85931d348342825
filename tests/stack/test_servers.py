import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import psycopg
import pytest
import redis

from skillyard.stack.servers import Postgres
from skillyard.testing.cluster import Servers, wait_until
from support.processes import descendants, listening_hosts, survivors

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

RUN_POSTGRES = """
import pathlib, sys
from skillyard.stack.servers import Postgres
Postgres(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1])).start().stop()
"""
DOCKER_CAPABILITIES = (
    "-all,+chown,+dac_override,+fowner,+fsetid,+kill,+setgid,+setuid,+setpcap,+net_bind_service,"
    "+net_raw,+sys_chroot,+mknod,+audit_write,+setfcap"
)


def query(url, sql):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


def run_postgres_under(wrapper, directory):
    if not shutil.which(wrapper[0]) or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip(f"{wrapper[0]} does not work here")
    command = [*wrapper, sys.executable, "-c", RUN_POSTGRES, directory]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_servers_listen_on_loopback_alone(servers):
    assert listening_hosts(servers.postgres.pid) == listening_hosts(servers.valkey.pid) == {"127.0.0.1"}


def test_the_servers_let_nobody_in_without_the_password(servers):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(servers.postgres.url(), password="guess")
    assert query(servers.postgres.url(), "SELECT DISTINCT auth_method FROM pg_hba_file_rules") == [
        ("scram-sha-256",)
    ]
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(f"redis://127.0.0.1:{servers.valkey.port}").ping()


def test_no_password_is_on_a_command_line_or_in_a_log(servers):
    for server in (servers.postgres, servers.valkey):
        shown = " ".join(psutil.Process(server.pid).cmdline()) + server.log()
        assert urlsplit(server.url()).password not in shown


def test_each_database_is_migrated_and_its_own(servers):
    first, second = servers.create_database(), servers.create_database()
    query(first, "INSERT INTO skillyard.skills (name) VALUES ('only_here')")
    assert query(second, "SELECT count(*) FROM skillyard.skills") == [(0,)]


def test_killed_servers_come_back_on_their_ports_with_the_data_whole(tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir(mode=0o700)
    with Servers(closed / ("a long name, 很长 " * 8) / ("it's $HOME 100% " * 8)) as servers:
        database_url, broker_url = servers.postgres.url(), servers.valkey.url()
        query(database_url, "CREATE TABLE kept AS SELECT lower('É') AS letter")
        servers.postgres.kill()
        servers.valkey.kill()
        # After a restart of the machine, the old process id belongs to someone else.
        (servers.postgres.directory / "data" / "postmaster.pid").write_text("1\n")
        # A thread that starts a server may end without taking it along.
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda server: server.start(), [servers.postgres, servers.valkey]))

        assert query(database_url, "SELECT letter FROM kept") == [("é",)]
        assert redis.Redis.from_url(broker_url).ping()
    assert stat.S_IMODE(closed.stat().st_mode) == 0o700


def test_a_half_made_data_folder_is_made_again(tmp_path):
    (tmp_path / "postgres" / "data.new" / "base").mkdir(parents=True)
    postgres = Postgres(tmp_path, tmp_path).start()
    try:
        assert query(postgres.url(), "SHOW server_encoding") == [("UTF8",)]
    finally:
        postgres.stop()


def test_servers_die_with_the_process_that_started_them_even_when_frozen(tmp_path):
    code = (
        "import pathlib, sys; from skillyard.testing.cluster import Servers\n"
        "servers = Servers(pathlib.Path(sys.argv[1])); servers.valkey.freeze(); print(flush=True); input()"
    )
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        started = descendants(owner.pid)
        assert {"postgres", "valkey-server"} <= {process.name() for process in survivors(started)}
        owner.kill()
    wait_until(lambda: not survivors(started))


@as_root
def test_root_runs_postgres_with_dockers_capabilities_and_then_with_fewer(tmp_path):
    docker = run_postgres_under(["setpriv", "--bounding-set", DOCKER_CAPABILITIES], tmp_path)
    assert docker.returncode == 0, docker.stderr
    assert (tmp_path / "postgres" / "data").stat().st_uid == 65534

    unable_to_change_user = run_postgres_under(["setpriv", "--bounding-set", "-setuid"], tmp_path)
    if "user namespace" in unable_to_change_user.stderr:
        pytest.skip("user namespaces are turned off here")
    assert unable_to_change_user.returncode == 0, unable_to_change_user.stderr


def test_root_in_a_container_with_a_single_user_runs_postgres(tmp_path):
    done = run_postgres_under(["unshare", "--map-root-user"], tmp_path)
    assert done.returncode == 0, done.stderr


@as_root
def test_root_with_no_capabilities_is_told_what_to_do(tmp_path):
    done = run_postgres_under(["setpriv", "--bounding-set", "-all"], tmp_path)
    assert "Run Skillyard as an ordinary user, or set SKILLYARD_DATABASE_URL" in done.stderr

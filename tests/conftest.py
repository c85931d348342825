"""Real servers and real parts for every test. Each pytest process has its own."""

import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import psycopg
import pytest

from skillyard.stack.servers import Postgres
from skillyard.testing.cluster import Cluster, Servers
from support.calls import Ledger, Skills
from support.forks import forking
from support.postgres import pooling

Postgres.major = int(os.environ.get("TEST_POSTGRES") or Postgres.major)

NO_LARGE_DOWNLOAD = {"SKILLYARD_MULTILINGUAL_MODEL": "none"}

SLOWEST = [
    "chaos/test_chaos.py",
    "stack/test_up.py",
    "chaos/test_transitions.py",
    "calls/test_recovery.py",
    "stack/test_installed.py",
    "test_tutorial.py",
    "operations/test_user_data.py",
    "integrations/test_adapters.py",
    "examples/test_examples.py",
    "calls/test_policies.py",
    "testing/test_stack.py",
    "stack/test_servers.py",
    "workers/test_trouble.py",
    "workers/test_memory.py",
    "operations/test_backups.py",
    "packs/test_demo.py",
    "search/test_models.py",
    "workflows/test_crashes.py",
    "console/test_editor.py",
    "console/test_in_a_browser.py",
    "protocols/test_mcp.py",
    "runtimes/test_mcp_hosting.py",
    "calls/test_user_connections.py",
    "calls/test_replay.py",
    "calls/test_trees.py",
    "calls/test_large_values.py",
    "packs/test_on_the_stack.py",
    "protocols/test_batches.py",
    "console/test_access.py",
    "console/test_pages.py",
    "workflows/test_undo.py",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported now stays to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Files that use the shared cluster come last, since its parts poll from then on, in use or not.

    Before and among them, slow files come first, so that pytest's processes finish together.
    """
    with_cluster = {item.path for item in items if "cluster" in item.fixturenames}

    def rank(item):
        name = item.nodeid.partition("::")[0].removeprefix("tests/")
        return item.path in with_cluster, SLOWEST.index(name) if name in SLOWEST else len(SLOWEST)

    items.sort(key=rank)


@pytest.fixture(scope="session", autouse=True)
def forked_commands():
    with forking():
        yield


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Shared. A test that stops a server makes `Servers` of its own."""
    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        _speed_up(servers.postgres.url())
        with pooling(servers) if os.environ.get("TEST_PGBOUNCER") else nullcontext():
            yield servers
    shutil.rmtree(servers.postgres.directory)


def _speed_up(url):
    """Gives up what no test can see: safety from a power cut, autovacuum, and a slow password hash."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("ALTER SYSTEM SET fsync = off")
        # It would visit the database of every finished test once a minute.
        connection.execute("ALTER SYSTEM SET autovacuum = off")
        connection.execute("SELECT pg_reload_conf()")
        connection.execute(
            "SELECT set_config(name, '1', false) FROM pg_settings WHERE name = 'scram_iterations'"
        )
        connection.execute(f"ALTER ROLE CURRENT_USER PASSWORD '{connection.info.password}'")


@pytest.fixture
def database_url(servers):
    return servers.create_database()


@pytest.fixture
def make_cluster(request, tmp_path_factory):
    """`make_cluster(env=None, servers=None)` gives a cluster with no parts started."""
    with ExitStack() as clusters:

        def make(env=None, servers=None):
            servers = servers or request.getfixturevalue("servers")
            env = NO_LARGE_DOWNLOAD | (env or {})
            return clusters.enter_context(Cluster(servers, tmp_path_factory.mktemp("cluster"), env=env))

        yield make


@pytest.fixture(scope="session")
def cluster(servers, tmp_path_factory):
    """One orchestrator and two workers, shared: a test uses skill names of its own, and kills no part."""
    with Cluster(servers, tmp_path_factory.mktemp("cluster"), env=NO_LARGE_DOWNLOAD) as cluster:
        with ThreadPoolExecutor() as threads:
            starts = [cluster.start_orchestrator, cluster.start_worker, cluster.start_worker]
            list(threads.map(lambda start: start(), starts))
        yield cluster


@pytest.fixture
def skills(cluster, tmp_path):
    return Skills(cluster, tmp_path)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def http(cluster):
    return cluster.http()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failed test shows what the parts of the shared cluster last said."""
    report = yield
    if report.failed and (cluster := getattr(item, "funcargs", {}).get("cluster")):
        report.sections += [(str(part.log_file), part.log()[-2000:]) for part in cluster.parts]
    return report

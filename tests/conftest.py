"""Real servers and real parts for every test. Each pytest process has its own."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from skillyard.testing.cluster import Cluster, Servers
from support.calls import Ledger, Skills


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Shared. A test that stops a server makes `Servers` of its own."""
    with Servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers
    shutil.rmtree(servers.postgres.directory)


@pytest.fixture
def database_url(servers):
    return servers.create_database()


@pytest.fixture
def make_cluster(request, tmp_path_factory):
    """`make_cluster(env=None, servers=None)` gives a cluster with no parts started."""
    with ExitStack() as clusters:

        def make(env=None, servers=None):
            servers = servers or request.getfixturevalue("servers")
            return clusters.enter_context(Cluster(servers, tmp_path_factory.mktemp("cluster"), env=env))

        yield make


@pytest.fixture(scope="session")
def cluster(servers, tmp_path_factory):
    """One orchestrator and two workers, shared: a test uses skill names of its own, and kills no part."""
    with Cluster(servers, tmp_path_factory.mktemp("cluster")) as cluster:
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

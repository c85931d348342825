import pytest

from skillyard.testing.cluster import Cluster
from support.calls import Ledger, Skills


@pytest.fixture(scope="module")
def module_cluster(request, servers, tmp_path_factory):
    """No parts are started. A module's `SETTINGS` go into their environment."""
    env = getattr(request.module, "SETTINGS", None)
    with Cluster(servers, tmp_path_factory.mktemp("cluster"), env=env) as cluster:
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

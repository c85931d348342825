import pytest

from skillyard.testing.cluster import Cluster


@pytest.fixture(scope="module")
def settings():
    """A short lease makes workers report often."""
    return {"SKILLYARD_LEASE_SECONDS": "3", "SKILLYARD_ALERT_INTERVAL_SECONDS": "0.1"}


@pytest.fixture(scope="module")
def cluster(servers, settings, tmp_path_factory):
    """An orchestrator for each file, whose tests start the workers."""
    with Cluster(servers, tmp_path_factory.mktemp("cluster"), env=settings) as cluster:
        cluster.start_orchestrator()
        yield cluster

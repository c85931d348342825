import pytest

from skillyard.testing.cluster import Cluster


@pytest.fixture(scope="module")
def module_cluster(request, servers, tmp_path_factory):
    """No parts are started. A module's `SETTINGS` go into their environment."""
    env = getattr(request.module, "SETTINGS", None)
    with Cluster(servers, tmp_path_factory.mktemp("cluster"), env=env) as cluster:
        yield cluster

"""Installations for the tests of operations."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from skillyard.testing.cluster import Cluster
from support.calls import Skills
from support.webhooks import Receiver

TOKEN = "a-token-for-prometheus"


@pytest.fixture(scope="session")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="session")
def closed_port():
    """Held, so that nothing else listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def _start(cluster, orchestrators):
    with ThreadPoolExecutor() as threads:
        worker = threads.submit(cluster.start_worker)
        cluster.orchestrators = [cluster.start_orchestrator() for _ in range(orchestrators)]
        worker.result()


@pytest.fixture(scope="module")
def pair(servers, receiver, tmp_path_factory):
    """Shared: a test uses skill names of its own. It ends with its module, since it polls even when idle."""
    env = {
        **receiver.env,
        "SKILLYARD_ALERT_INTERVAL_SECONDS": "0.2",
        "SKILLYARD_METRICS_TOKEN": TOKEN,
        "SKILLYARD_EMBEDDING_MODEL": "none",
        "NO_PROXY": "127.0.0.1",
    }
    with Cluster(servers, tmp_path_factory.mktemp("pair"), env=env) as cluster:
        _start(cluster, 2)
        yield cluster


@pytest.fixture(scope="module")
def alone(servers, closed_port, tmp_path_factory):
    """For a module that counts or deletes everything."""
    env = {"SKILLYARD_ALERT_INTERVAL_SECONDS": "0.2", "SKILLYARD_EMBEDDING_MODEL": "none"}
    env |= {"SKILLYARD_CALLBACK_HOSTS": f"127.0.0.1:{closed_port}", "NO_PROXY": "127.0.0.1"}
    folder = tmp_path_factory.mktemp("alone")
    with Cluster(servers, folder, env=env) as cluster:
        _start(cluster, 1)
        yield SimpleNamespace(cluster=cluster, http=cluster.http(), skills=Skills(cluster, folder))

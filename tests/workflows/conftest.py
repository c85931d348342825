import pytest

from support.calls import Ledger, Skills


@pytest.fixture
def skills(cluster, tmp_path):
    return Skills(cluster, tmp_path)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def http(cluster):
    return cluster.http()

import os
import subprocess
import sys

import pytest

from skillyard.errors import SkillyardError
from skillyard.stack.binaries import POSTGRES_MAJOR, server_binaries
from skillyard.testing.cluster import wait_until
from support.forms import slow
from support.processes import taken_port


def install(cache, **env):
    return subprocess.Popen(
        [sys.executable, "-c", "from skillyard.stack.binaries import *; print(server_binaries(), end='')"],
        env={**os.environ, "XDG_CACHE_HOME": str(cache), **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@slow
def test_after_an_interrupted_install_two_at_once_install_once_and_both_work(tmp_path):
    cache = tmp_path / "my cache"
    with install(cache) as interrupted:
        wait_until(lambda: any(cache.glob("skillyard/*/downloads/packages/*")), timeout=120)
        interrupted.kill()

    outputs = [process.communicate() for process in [install(cache), install(cache)]]

    assert sum("Installing" in errors for _, errors in outputs) == 1
    for folder, errors in outputs:
        assert folder.startswith(str(cache)), errors
        version = subprocess.check_output([f"{folder}/postgres", "--version"], text=True)
        assert f"(PostgreSQL) {POSTGRES_MAJOR}." in version
    assert not any(cache.glob("skillyard/*/downloads"))


def test_without_a_network_the_message_offers_servers_of_ones_own(tmp_path):
    with taken_port(listening=False) as port:
        proxy = f"http://127.0.0.1:{port}"
        _, errors = install(
            tmp_path, HTTPS_PROXY=proxy, https_proxy=proxy, NO_PROXY="", no_proxy=""
        ).communicate()
    assert "Check the network and try again, or set SKILLYARD_DATABASE_URL" in errors


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(SkillyardError, match="Set XDG_CACHE_HOME"):
        server_binaries()

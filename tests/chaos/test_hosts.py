"""The chaos run on several hosts, and the network that it stands on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from chaos import hosts
from chaos.faults import HOST_KINDS, KINDS
from skillyard.testing.cluster import wait_until
from support.forms import slow
from support.processes import descendants, survivors

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module", autouse=True)
def namespaces():
    if reason := hosts.why_not():
        pytest.skip(reason)


def start_apart(module, *arguments):
    command = [
        "setpriv",
        "--pdeathsig",
        "KILL",
        *hosts.apart(sys.executable, "-m", module, *map(str, arguments)),
    ]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_apart(module, *arguments):
    with start_apart(module, *arguments) as process:
        try:
            output = process.communicate()[0]
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output


def test_cuts_and_delays_do_what_they_say(tmp_path):
    run_apart("chaos.outages", "cuts_and_delays_do_what_they_say", tmp_path)


def test_nothing_is_left_of_a_run_that_is_killed(tmp_path):
    """A namespace with no name ends with its last process."""
    with start_apart("chaos.outages", "a_host_waits", tmp_path) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            inside = descendants(process.pid)
            assert len({os.readlink(f"/proc/{each.pid}/ns/net") for each in inside}) == 2
        finally:
            process.kill()
    wait_until(lambda: not survivors(inside))


@slow
def test_half_open_connections_are_given_up(tmp_path):
    run_apart("chaos.outages", "half_open_connections_are_given_up", tmp_path)


@slow
def test_every_promise_is_kept_while_hosts_and_links_fail():
    kinds = KINDS + HOST_KINDS
    output = run_apart("chaos", "--calls", 3000, "--faults", len(kinds), "--minutes", 15)
    assert all(f"  {action} {kind} " in output for action, kind in [*kinds, ("upgrade", "all")])

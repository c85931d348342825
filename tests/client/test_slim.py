"""skillyard-slim, built from its sdist and installed alone, with the oldest dependencies that it allows."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from zipfile import ZipFile

import pytest
from uv import find_uv_bin

CHECKOUT = Path(__file__).resolve().parents[2]
SLIM = CHECKOUT / "clients" / "python"
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slim")
    output(find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder, SLIM)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def programs(wheel):
    venv = wheel.parent / "venv"
    output(find_uv_bin(), "venv", "--python", sys.executable, venv)
    oldest = ("--resolution=lowest-direct", "--only-binary=:all:", "-r", SLIM / "pyproject.toml")
    output(find_uv_bin(), "pip", "install", "--python", venv, *oldest, wheel)
    return venv / "bin"


def test_the_wheel_holds_the_shared_packages_at_the_full_packages_version(wheel):
    source = CHECKOUT / "platform"
    with ZipFile(wheel) as archive:
        nested = {
            name: archive.read(name) for name in archive.namelist() if Path(name).match("skillyard/*/*")
        }
    shared = [
        path for name in ("client", "integrations", "sdk") for path in source.glob(f"skillyard/{name}/*.py")
    ]
    assert nested == {str(path.relative_to(source)): path.read_bytes() for path in shared}
    full = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    assert wheel.name == f"skillyard_slim-{full['project']['version']}-py3-none-any.whl"


@pytest.mark.parametrize("platform", ["windows", "x86_64-apple-darwin", "aarch64-apple-darwin", "linux"])
def test_it_needs_at_most_15_packages_and_each_has_a_wheel(platform):
    target = ("--python-platform", platform, "--python-version=3.11", "--only-binary=:all:")
    pinned = output(find_uv_bin(), "pip", "compile", "--no-header", *target, SLIM / "pyproject.toml")
    assert 2 <= pinned.count("==") < 15


def test_everything_imports_without_the_modules_that_only_unix_has(programs):
    program = """
import importlib, pkgutil, sys
import asyncio, subprocess  # The standard library chooses its own modules by platform.
sys.modules |= dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty"])
from skillyard import *
for package in map(importlib.import_module, ["skillyard.client", "skillyard.sdk"]):
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if module.name != "skillyard.sdk.spans":  # Only a running skill loads it, and that takes the full package.
            importlib.import_module(module.name)
"""
    output(programs / "python", "-I", "-c", program)


def test_an_adapter_needs_its_framework_only_when_it_is_used(programs):
    program = """
from skillyard.integrations import langchain, openai_agents, pydantic_ai
for adapter in (langchain, openai_agents, pydantic_ai):
    try:
        getattr(adapter, adapter.__all__[0])
    except ModuleNotFoundError as error:
        print(error)
"""
    advice = re.findall(r"pip install '([a-z-]+)", output(programs / "python", "-I", "-c", program))
    assert advice == ["langchain", "openai-agents", "pydantic-ai-slim"]


@pytest.mark.parametrize(
    "command",
    [
        ["skillyard", "up", "--skills", "."],
        ["python", "-Im", "skillyard", "demo"],
        ["python", "-Ic", "import skillyard.testing.plugin"],
        ["python", "-Ic", "from skillyard import testing"],
    ],
)
def test_what_only_the_full_package_has_says_so(programs, command):
    done = run(programs / command[0], *command[1:])
    assert done.returncode == 1
    assert "the full package, skillyard." in done.stderr.splitlines()[-1]


def test_the_client_and_the_bridge_reach_a_cluster(programs, cluster, skills):
    with skills:
        skills.add("slim_echo", "def run(ctx, day): return day")
    env = {"SKILLYARD_URL": cluster.url, "SKILLYARD_API_KEY": cluster.api_key}
    program = """
import asyncio, datetime, skillyard
day = {"day": datetime.date(2030, 1, 31)}
print(skillyard.Client().submit("slim_echo", day, wait=None, on_progress=str).result)
print(asyncio.run(skillyard.AsyncClient().call("slim_echo", **day)))
"""
    assert output(programs / "python", "-c", program, env=env).split() == ["2030-01-31"] * 2
    # The first request loads the server's SDK, which can outlast the bridge's wait once its input has ended.
    cluster.http().post("/mcp", json=PING)
    reply = output(programs / "skillyard", "mcp", "--user", "u-1", input=json.dumps(PING), env=env)
    assert json.loads(reply) == {"jsonrpc": "2.0", "id": 1, "result": {}}


def test_the_bridge_says_when_it_has_no_server(programs, tmp_path):
    done = run(programs / "skillyard", "mcp", "--home", tmp_path, env={})
    assert done.stderr.startswith(
        f"error: SKILLYARD_URL is not set, and no local stack is running in {tmp_path}"
    )

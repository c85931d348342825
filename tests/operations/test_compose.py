"""The compose file, as Compose reads it. With no Docker engine, its commands run as plain processes."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx2
import psycopg
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from skillyard.stack.binaries import server_binaries
from skillyard.stack.parts import wait_ready
from skillyard.stack.ports import free_port
from skillyard.stack.servers import Postgres
from skillyard.testing.cluster import wait_until
from skillyard_worker.isolation.preflight import can_confine
from support.forms import slow
from support.programs import Program, installed
from support.skills import write_skill

ROOT = Path(__file__).parents[2]
OURS = ("migrate", "orchestrator", "worker", "flower")


def copy_files(folder):
    shutil.copy(ROOT / "docker-compose.yml", folder)
    shutil.copytree(ROOT / "deploy" / "compose", folder / "deploy" / "compose")


def compose_config(folder):
    command = [installed("docker-compose") / "docker-compose", "--profile", "*", "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    copy_files(folder)
    subprocess.run([ROOT / "deploy" / "make-env"], cwd=folder, check=True, capture_output=True)
    (folder / ".env.secrets").write_text("SKILLYARD_SECRET_TOKEN=thirteen-long\n")
    (folder / ".env.settings").write_text(
        f"SKILLYARD_EMBEDDING_MODEL=none\nSKILLYARD_SANDBOX={can_confine()}\n"
    )
    return folder


@pytest.fixture(scope="module")
def services(folder):
    done = compose_config(folder)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))["services"]


def test_there_is_no_default_password(tmp_path):
    copy_files(tmp_path)
    done = compose_config(tmp_path)
    assert done.returncode != 0 and "run deploy/make-env" in done.stderr


def test_passwords_are_private_made_once_and_on_no_command_line(folder, services):
    before = (folder / ".env").read_text()
    assert stat.S_IMODE((folder / ".env").stat().st_mode) == 0o600
    assert subprocess.run([ROOT / "deploy" / "make-env"], cwd=folder, capture_output=True).returncode == 1
    assert (folder / ".env").read_text() == before
    passwords = {line.partition("=")[2] for line in before.splitlines() if line[:1].isalpha()}
    commands = json.dumps([(one.get("command"), one.get("healthcheck")) for one in services.values()])
    assert len(passwords) == 7 and not any(password in commands for password in passwords)
    assert [name for name, one in services.items() if "thirteen-long" in json.dumps(one)] == ["worker"]


def test_nothing_is_root_exposed_or_unchecked(services):
    assert "\nUSER 10001:10001\n" in (ROOT / "Dockerfile").read_text()
    assert all(services[name]["init"] and "user" not in services[name] for name in OURS)
    assert [(services[name]["user"], "ports" in services[name]) for name in ("postgres", "redis")] == [
        ("postgres", False),
        ("valkey", False),
    ]
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, one in services.items() if "healthcheck" not in one] == ["migrate"]
    assert {name for name, one in services.items() if "profiles" in one} == {
        "jaeger",
        "traces",
        "prometheus",
        "grafana",
    }


def test_every_file_that_the_image_or_a_service_needs_is_there(folder, services):
    mounts = [
        one["source"]
        for service in services.values()
        for one in service.get("volumes", [])
        if one["type"] == "bind"
    ]
    lines = [line.split() for line in (ROOT / "Dockerfile").read_text().splitlines()]
    copied = [
        name for line in lines if line[:1] == ["COPY"] and "--from=build" not in line for name in line[1:-1]
    ]
    assert all(
        (ROOT / name).exists() for name in [*copied, *(os.path.relpath(one, folder) for one in mounts)]
    )
    assert {f"!{name}" for name in copied} <= set((ROOT / ".dockerignore").read_text().split())


def test_settings_in_either_file_arrive_and_no_empty_value_hides_one(folder, services, tmp_path):
    def environments():
        found = json.loads(compose_config(tmp_path).stdout)["services"]
        return [found[name]["environment"] for name in ("orchestrator", "worker")]

    copy_files(tmp_path)
    uncommented = re.sub(r"^#(?=[A-Z_]+=)", "", (folder / ".env").read_text(), flags=re.MULTILINE)
    (tmp_path / ".env").write_text(f"{uncommented}PUBLIC_URL=https://tools.example.com\n")
    orchestrator, worker = environments()
    assert orchestrator["SKILLYARD_PUBLIC_URL"] == "https://tools.example.com"
    assert orchestrator["SKILLYARD_TRACE_URL"].endswith("/trace/{trace_id}")
    assert orchestrator["SKILLYARD_WEBHOOK_SECRET"].startswith("whsec_")
    assert worker["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://jaeger:4318"

    empty = {name for one in OURS for name, value in services[one]["environment"].items() if not value}
    assert "SKILLYARD_WEBHOOK_URL" in empty
    shutil.copy(folder / ".env", tmp_path)
    (tmp_path / ".env.settings").write_text("".join(f"{name}=mine\n" for name in empty))
    for environment in environments():
        assert {name for name in empty if environment[name] != "mine"} == set()


def test_the_manuals_settings_for_sign_in_reach_only_the_orchestrator(folder, tmp_path):
    copy_files(tmp_path)
    shutil.copy(folder / ".env", tmp_path)
    example = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "guides" / "sign-in.md").read_text(), re.DOTALL)[
        1
    ]
    (tmp_path / ".env.sign-in").write_text(example)
    found = json.loads(compose_config(tmp_path).stdout)["services"]
    assert [name for name, one in found.items() if "OIDC_CLIENT_SECRET" in json.dumps(one)] == [
        "orchestrator"
    ]
    given = found["orchestrator"]["environment"]
    assert given["SKILLYARD_PUBLIC_URL"] == "https://skills.example.com"
    assert json.loads(given["SKILLYARD_OIDC_GROUPS"])["on-call"] == ["approve"]


def test_skills_share_a_network_with_nothing_that_shows_data_without_a_password(services):
    near = {name for name, one in services.items() if one["networks"].keys() & services["worker"]["networks"]}
    assert near == {*OURS, "postgres", "redis", "traces"}
    [alias] = services["jaeger"]["networks"]["monitoring"]["aliases"]
    assert services["traces"]["command"][1] == f"TCP:{alias}:4318"
    assert services["traces"]["networks"]["default"]["aliases"] == ["jaeger"]


def test_the_images_lock_agrees_with_pyproject_and_names_no_host():
    text, advice = (ROOT / "deploy" / "requirements.txt").read_text(), "Run `make lock`."
    assert "://" not in text and not re.search(r"^-", text, re.MULTILINE)
    direct = {}
    for entry in re.split(r"\n(?=\w)", text)[1:]:
        assert "--hash=sha256:" in entry
        if "(pyproject.toml)" in entry:
            pin = Requirement(entry.partition(" \\")[0])
            direct[canonicalize_name(pin.name)] = pin
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = {canonicalize_name(one.name): one for one in map(Requirement, listed)}
    assert direct.keys() == wanted.keys(), advice
    for name, one in wanted.items():
        [version] = direct[name].specifier
        assert version.version in one.specifier and one.extras <= direct[name].extras, f"{one}: {advice}"


class Containers:
    """Runs services with only their own environment. Hosts and ports are swapped for loopback ones."""

    def __init__(self, services, folder, postgres, cleanup):
        self._services, self._folder, self._cleanup = services, folder, cleanup
        redis = free_port()
        self._swaps = {
            "postgres:5432": f"127.0.0.1:{postgres.port}",
            ":5432/": f":{postgres.port}/",
            "@redis:": "@127.0.0.1:",
            ":6379/": f":{redis}/",
            " 6379": f" {redis}",
            "0.0.0.0": "127.0.0.1",
        }

    def start(self, name, inner_port=None):
        """It is ready once its own health check passes."""
        port = free_port()
        service, env = self._prepare(name, {inner_port: str(port)} if inner_port else {})
        kind, *check = service["healthcheck"]["test"]
        check = ["sh", "-c", *check] if kind == "CMD-SHELL" else check

        def is_healthy():
            return subprocess.run(check, env=env, capture_output=True).returncode == 0

        program = Program(f"{name}-{port}", self._folder, service["command"], env, is_healthy)
        program.url = f"http://127.0.0.1:{port}"
        self._cleanup.callback(program.kill)
        program.spawn()
        return program

    def run(self, name, *command, **more):
        service, env = self._prepare(name, {})
        command = command or service["command"]
        return subprocess.run(command, env=env | more, cwd=self._folder, capture_output=True, text=True)

    def health_check(self, name):
        return self._prepare(name, {})[0]["healthcheck"]["test"][1:]

    def _prepare(self, name, ports):
        text = json.dumps(self._services[name])
        for old, new in self._swaps.items():
            text = text.replace(old, new)
        for old, new in ports.items():
            text = text.replace(f'"{old}"', f'"{new}"').replace(f"127.0.0.1:{old}/", f"127.0.0.1:{new}/")
        service = json.loads(text)
        path = f"{Path(sys.executable).parent}:{server_binaries()}:{os.defpath}"
        return service, {"PATH": path, "HOME": str(self._folder), **service["environment"]}


@slow
def test_its_own_commands_and_environment_run_two_orchestrators_and_two_workers(services, tmp_path):
    with ExitStack() as cleanup:
        # What the Postgres image does with its variables, done to an embedded server.
        postgres, made = Postgres(tmp_path, tmp_path), services["postgres"]["environment"]
        cleanup.callback(postgres.kill)
        with psycopg.connect(postgres.start().url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {made['POSTGRES_DB']}")
            connection.execute(f"ALTER ROLE {made['POSTGRES_USER']} PASSWORD '{made['POSTGRES_PASSWORD']}'")
        containers = Containers(services, tmp_path, postgres, cleanup)
        assert containers.run("postgres", *containers.health_check("postgres")).returncode == 0
        wait_ready([containers.start("redis")])

        assert containers.run("migrate").returncode == 0
        assert containers.run("worker", *containers.health_check("worker")).returncode == 1

        orchestrators = [containers.start("orchestrator", "8400") for _ in range(2)]
        workers = [containers.start("worker") for _ in range(services["worker"]["deploy"]["replicas"])]
        flower = containers.start("flower", "5555")
        key = containers.run(
            "migrate", "skillyard", "keys", "create", "admin", "--role", "admin"
        ).stdout.strip()
        wait_until(lambda: all("worker_ready" in worker.log() for worker in workers), timeout=120)
        wait_ready([*orchestrators, *workers, flower])

        code = "def run(ctx): return len(ctx.secret('TOKEN'))"
        skill = write_skill(tmp_path / "skills", "measure", code, execute={"secrets": ["TOKEN"]})
        access = {"SKILLYARD_URL": orchestrators[0].url, "SKILLYARD_API_KEY": key}
        assert containers.run("orchestrator", "skillyard", "publish", skill, **access).returncode == 0
        http = cleanup.enter_context(
            httpx2.Client(headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60)
        )

        def call(orchestrator):
            return http.post(f"{orchestrator.url}/v1/calls", json={"skill": "measure"}).json().get("result")

        wait_until(lambda: call(orchestrators[1]) == 13)
        token = {
            "Authorization": f"Bearer {services['orchestrator']['environment']['SKILLYARD_METRICS_TOKEN']}"
        }
        wait_until(
            lambda: (
                "\nskillyard_workers 2.0" in http.get(f"{orchestrators[1].url}/metrics", headers=token).text
            )
        )
        login = httpx2.URL(services["flower"]["environment"]["SKILLYARD_FLOWER_URL"])
        wait_until(
            lambda: (
                "measure" in http.get(f"{flower.url}/api/tasks", auth=(login.username, login.password)).text
            )
        )

        for stopped in (orchestrators[0], workers[0]):
            stopped.terminate()
        assert [orchestrators[0].wait(60), workers[0].wait(60)] == [0, 0]
        assert call(orchestrators[1]) == 13

"""The parts that are `skillyard` commands. Credentials reach them in the environment."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx2

from skillyard.errors import SkillyardError
from skillyard.stack.part import Part
from skillyard.stack.ports import HOST

# -P: a file in the working folder, such as the user's `celery.py`, must not stand in for a library.
SKILLYARD = [sys.executable, "-P", "-m", "skillyard"]


class Command(Part):
    def __init__(self, name: str, logs: Path, env: Mapping[str, str], arguments: Sequence[str]) -> None:
        super().__init__(name, logs / f"{name}.log")
        self.env = {**env, "PYTHONUNBUFFERED": "1"}
        self.arguments = list(arguments)

    def spawn(self) -> None:
        self._launch([*SKILLYARD, *self.arguments], self.env)

    def failure(self, what: str) -> SkillyardError:
        """A command that says what is wrong needs no log around it."""
        _, says, message = f"\n{self.log_since_start()}".partition("\nerror: ")
        return SkillyardError(f"{self.name} {what}: {message.rstrip()}") if says else super().failure(what)


class Orchestrator(Command):
    def __init__(
        self, name: str, logs: Path, env: Mapping[str, str], *, port: int, skills: Path | None = None
    ) -> None:
        watch = ["--skills", str(skills)] if skills else []
        super().__init__(name, logs, env, ["serve", "--host", HOST, "--port", str(port), *watch])
        self.url = f"http://{HOST}:{port}"

    def is_ready(self) -> bool:
        return _answers(f"{self.url}/readyz")


class Worker(Command):
    def __init__(
        self, name: str, logs: Path, env: Mapping[str, str], *, concurrency: int, queues: str | None = None
    ) -> None:
        chosen = ["--queues", queues] if queues else []
        super().__init__(name, logs, env, ["worker", "--concurrency", str(concurrency), *chosen])

    def is_ready(self) -> bool:
        return "worker_ready" in self.log_since_start()


class Flower(Command):
    def __init__(self, name: str, logs: Path, env: Mapping[str, str], *, port: int, password: str) -> None:
        self.url = f"http://skillyard:{password}@{HOST}:{port}"
        super().__init__(name, logs, {**env, "SKILLYARD_FLOWER_URL": self.url}, ["flower"])

    def is_ready(self) -> bool:
        return _answers(f"{self.url}/healthcheck")


def _answers(url: str) -> bool:
    try:
        # Plain HTTP on loopback: no proxy, and no certificates to load at every poll.
        return httpx2.get(url, timeout=2, trust_env=False, verify=False).is_success
    except httpx2.TransportError:
        return False

"""One module a system, with `CONFIGURATIONS` and `running(place, configuration)`, which yields `Calls`."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from skillyard.stack.parts import Part
from skillyard.testing.cluster import Servers

IN_FLIGHT = 32
READY = "the worker is ready"


@dataclass(frozen=True)
class Place:
    """A scratch directory, and the Postgres and Redis servers that all systems share."""

    directory: Path
    servers: Servers


@dataclass(frozen=True)
class Calls:
    """Each submits work and waits for its result, which is the number that it was given."""

    single: Callable[[int], object]
    chain: Callable[[int], object] | None


class Worker(Part):
    """Runs `python -m ARGUMENTS` for a `with` block, which begins once it has printed `READY`."""

    def __init__(self, place: Place, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        super().__init__(arguments[0], place.directory / "worker.log")
        self._command = [sys.executable, "-u", "-m", *arguments]
        self._env = {**os.environ, **env}

    def spawn(self) -> None:
        self._launch(self._command, self._env, cwd=Path(__file__).parents[2])

    def is_ready(self) -> bool:
        return READY in self.log_since_start()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

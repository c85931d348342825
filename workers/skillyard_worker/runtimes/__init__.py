"""Runtimes turn a bundle into something to call. They run inside the sandbox, never in the worker.

A runtime is a module with `load(bundle: str, manifest: dict) -> Entry`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

RUNTIMES = {
    "python": "skillyard_worker.runtimes.python",
}


class Entry(Protocol):
    @property
    def is_async(self) -> bool: ...

    @property
    def keeps_state(self) -> bool:
        """Whether its threads may live on between calls."""

    def prepare(self, arguments: dict[str, Any]) -> Callable[[Any], Any]:
        """A function of `ctx` that gives the result, or an awaitable of it."""


def load_entry(bundle: str, manifest: dict[str, Any]) -> Entry:
    entry: Entry = import_module(RUNTIMES[manifest["execute"]["runtime"]]).load(bundle, manifest)
    return entry

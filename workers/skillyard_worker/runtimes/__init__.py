"""Runtimes turn a bundle into something to call. They run inside the sandbox, never in the worker.

A runtime is a module named as in the manifest, with `load(bundle: str, manifest: dict) -> Entry`.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol


class ToolFailed(Exception):
    """An existing tool failed and may have acted. Unlike other exceptions, its message reaches the caller."""

    def __init__(self, message: str, *, after: float | None = None) -> None:
        super().__init__(message)
        self.after = after


class BadOutput(Exception):
    """An existing tool's output cannot be a result, and another attempt would give the same."""


class Entry(Protocol):
    @property
    def is_async(self) -> bool: ...

    @property
    def keeps_state(self) -> bool:
        """Whether its threads may live on between calls."""

    @property
    def keeps_processes(self) -> bool:
        """Whether its child processes may, too. They still die with the runner."""

    def prepare(self, arguments: dict[str, Any]) -> Callable[[Any], Any]:
        """A function of `ctx` that gives the result, or an awaitable of it."""


def load_entry(bundle: str, manifest: dict[str, Any]) -> Entry:
    entry: Entry = import_module(f"{__name__}.{manifest['execute']['runtime']}").load(bundle, manifest)
    return entry

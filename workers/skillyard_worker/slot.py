"""One unit of a worker's concurrency, which a waiting parent lends to its children."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self, TypeVar

from skillyard.store.records import Call

T = TypeVar("T")
OnSuccess = Callable[[Call], None]  # is given a call that has succeeded, before that is on record


class LocalWorker(Protocol):
    """What a parent asks of the supervisor."""

    @property
    def queues(self) -> list[str]: ...

    async def run(self, child: Call, slot: "Slot", on_success: OnSuccess | None = None) -> Call | None: ...

    async def unwind(self, call: Call, slot: "Slot") -> Call: ...


class Slot:
    """It stays taken until all that was started in it is done: a child outlives its parent's attempt."""

    def __init__(self, worker: LocalWorker) -> None:
        self.worker = worker
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def run_to_the_end(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """Start `work`, which goes on even if the wait for it is cancelled."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

"""Keeps large values from stalling an event loop or filling its process.

A small value is handled on the spot. A large one first waits for a turn, so that a process holds only a few
at once, and is then parsed or checked in a helper process.
"""

import asyncio
import gc
import json
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import reduce
from operator import getitem
from typing import Literal, TypeVar, TypeVarTuple
from weakref import WeakSet, WeakValueDictionary

from skillyard.common import offload
from skillyard.sdk.jsonvalues import Unparsed

T = TypeVar("T")
Args = TypeVarTuple("Args")
# Each purpose has its own turns. With one queue, a holder could deadlock by waiting for a task behind it.
Purpose = Literal["parsing", "reading", "recording"]

INLINE_BYTES = 32 * 1024
_MIB = 1024 * 1024
# Values above this size queue apart, so that a value of 100 kB never waits for those of 16 MB.
_HUGE_BYTES = 2 * _MIB
_TURNS, _HUGE_TURNS = 4, 1
_UPLOADS = 32

_queues: WeakValueDictionary[tuple[object, ...], asyncio.Semaphore] = WeakValueDictionary()
_holders: WeakSet[asyncio.Task[object]] = WeakSet()


def owner_of(caller: str, tenant_id: str | None, user_id: str | None) -> str:
    return f"{caller}\0{tenant_id or ''}\0{user_id or ''}"


class Turn(ExitStack):
    """Permission to hold one large value, from `take` until the `with` block ends."""

    def __init__(self, owner: str, purpose: Purpose = "parsing") -> None:
        super().__init__()
        self.owner, self._purpose = owner, purpose

    async def take(self, size: int) -> None:
        """Returns at once for a small value, and for a task that already has a turn."""
        if size <= INLINE_BYTES or (task := asyncio.current_task()) is None or task in _holders:
            return
        is_huge = size > _HUGE_BYTES
        queue = (asyncio.get_running_loop(), self._purpose, is_huge)
        turns = _HUGE_TURNS if is_huge else _TURNS
        # Only a few of an owner's tasks enter the shared queue, so its backlog delays nobody else.
        await self._wait((*queue, self.owner), min(turns, offload.PER_OWNER))
        await self._wait(queue, turns)
        _holders.add(task)
        self.callback(_holders.discard, task)

    async def _wait(self, name: tuple[object, ...], turns: int) -> None:
        semaphore = _queues.setdefault(name, asyncio.Semaphore(turns))
        await semaphore.acquire()
        self.callback(semaphore.release)


@asynccontextmanager
async def turn(owner: str, size: int, purpose: Purpose = "parsing") -> AsyncIterator[None]:
    with Turn(owner, purpose) as held:
        await held.take(size)
        yield


def uploads(owner: str) -> asyncio.Semaphore:
    """Bounds one owner's large uploads in a process. There is no shared bound, which slow senders could fill."""
    return _queues.setdefault((asyncio.get_running_loop(), owner), asyncio.Semaphore(_UPLOADS))


async def run(function: Callable[[*Args], T], *args: *Args, owner: str, size: int) -> T:
    """`function(*args)`, which works on `size` bytes of JSON. Raises `offload.Stopped` past generous limits."""
    if size <= INLINE_BYTES:
        return function(*args)
    # Parsed JSON takes up to 30 times the room of its text, and masking it makes a copy.
    memory_mb = max(offload.MEMORY_MB, 64 * size // _MIB)
    async with turn(owner, size):
        return await offload.run(
            _without_gc, function, args, owner=owner, seconds=10 + 2 * size // _MIB, memory_mb=memory_mb
        )


def split_off_arguments(body: bytes, under: tuple[str, ...] = ()) -> tuple[bytes, str | None]:
    """A request's body without its `arguments`, and those as text. It is here so that a helper imports little."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        holder = reduce(getitem, under, whole := json.loads(body))
        if isinstance(holder["arguments"], dict):
            arguments = Unparsed.of(holder.pop("arguments"))
            return json.dumps(whole).encode(), arguments.text
    return body, None


def _without_gc(function: Callable[[*Args], T], args: tuple[*Args]) -> T:
    """JSON has no cycles, and looking for them would double the time that parsing takes."""
    gc.disable()
    try:
        return function(*args)
    finally:
        gc.enable()

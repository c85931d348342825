"""Celery's pool, which is the supervisor's event loop: a call in progress costs no thread."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Self
from uuid import UUID

import structlog
import uvloop
from celery.concurrency.base import BasePool

from skillyard_worker.supervisor import Supervisor

log = structlog.get_logger()


class SupervisorThread:
    def __init__(self, supervising: AbstractAsyncContextManager[Supervisor]) -> None:
        self._supervising = supervising
        self._started: Future[tuple[asyncio.AbstractEventLoop, Supervisor]] = Future()
        self._stop = asyncio.Event()
        self._deliveries: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._loop, self._supervisor = self._started.result()
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for the calls in progress."""
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def pool_class(self) -> type:
        def on_apply(_: Any, *__: Any, correlation_id: str, **hooks: Any) -> None:
            hooks["accept_callback"](os.getpid(), time.monotonic())
            self._loop.call_soon_threadsafe(self._begin, correlation_id, hooks["callback"])

        return type("SupervisorPool", (BasePool,), {"on_apply": on_apply, "signal_safe": False})

    def _begin(self, task_id: str, acknowledge: Callable[[tuple[bool, None, float]], None]) -> None:
        async def deliver() -> None:
            try:
                await self._supervisor.deliver(UUID(task_id))
            except Exception:
                log.exception("delivery_failed", call_id=task_id)
            finally:
                # This frees the slot, and says nothing of the outcome: whoever ends the call tells Flower.
                acknowledge((False, None, 0))

        task = self._loop.create_task(deliver())
        self._deliveries.add(task)
        task.add_done_callback(self._deliveries.discard)

    def _run(self) -> None:
        try:
            uvloop.run(self._supervise())
        except BaseException as error:
            if not self._started.done():
                self._started.set_exception(error)
                return
            # A worker without its supervisor would swallow messages. The watchdog kills the runners.
            log.exception("supervisor_failed")
            os._exit(1)

    async def _supervise(self) -> None:
        async with self._supervising as supervisor:
            self._started.set_result((asyncio.get_running_loop(), supervisor))
            await self._stop.wait()
            supervisor.is_closing = True
            while self._deliveries:
                await asyncio.wait(self._deliveries)

"""`skillyard worker`: Celery takes the messages, and its threads hand them to the supervisor's loop."""

import asyncio
import gc
import os
import secrets
import socket
import threading
import warnings
from concurrent.futures import Future
from typing import Any
from uuid import UUID

import structlog
import uvloop
from celery import signals
from celery.exceptions import CPendingDeprecationWarning, Ignore, SecurityWarning

from skillyard.calls.broker import TASK, celery_app, lanes_of
from skillyard.settings import Settings
from skillyard.store.migrate import require_current_schema
from skillyard.telemetry.logs import configure_logging
from skillyard_worker.supervisor import Supervisor, supervising

log = structlog.get_logger()


def run_worker(settings: Settings, concurrency: int, queues: list[str]) -> None:
    configure_logging(settings)
    require_current_schema(settings.address("database_url"))
    # Never the name of an earlier process, even in a container: claims are told apart by it.
    name = f"worker-{os.getpid()}-{secrets.token_hex(2)}@{socket.gethostname()}"
    app = celery_app(settings.address("broker_url"))
    thread = _SupervisorThread(settings, name, concurrency, queues)

    @app.task(name=TASK, bind=True, send_events=False, typing=False)  # type: ignore[untyped-decorator]
    def run(task: Any, *_: object, **__: object) -> None:
        thread.deliver(task.request.id)
        # A delivery says nothing of its call's outcome. Whoever ends the call tells Flower.
        raise Ignore

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_ready.connect(lambda **_: log.info("worker_ready", name=name, queues=queues), weak=False)
    # Neither applies: runners give up root's privileges, and Postgres, not Celery, sees to duplicates.
    warnings.simplefilter("ignore", SecurityWarning)
    warnings.simplefilter("ignore", CPendingDeprecationWarning)
    with thread:
        gc.freeze()
        worker = app.Worker(
            hostname=name,
            pool_cls="threads",
            concurrency=concurrency,
            queues=[lane for queue in queues for lane in lanes_of(queue)],
            without_gossip=True,
            without_mingle=True,
            redirect_stdouts=False,
            quiet=True,
        )
        worker.start()
    raise SystemExit(worker.exitcode)


class _SupervisorThread:
    def __init__(self, settings: Settings, name: str, concurrency: int, queues: list[str]) -> None:
        self._supervising = supervising(settings, name, concurrency, queues)
        self._started: Future[tuple[asyncio.AbstractEventLoop, Supervisor]] = Future()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()
        self._loop, self._supervisor = self._started.result()

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def deliver(self, task_id: str) -> None:
        """Holds this thread, and so one of Celery's slots, for as long as the call holds a runner."""
        try:
            asyncio.run_coroutine_threadsafe(self._supervisor.deliver(UUID(task_id)), self._loop).result()
        except BaseException:  # anything that escaped would cost the pool this slot for good
            log.exception("delivery_failed", call_id=task_id)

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

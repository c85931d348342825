"""`skillyard worker`: Celery takes the messages, and its pool hands them to the supervisor."""

import gc
import os
import secrets
import socket
import warnings

import structlog
from celery import signals
from celery.exceptions import CPendingDeprecationWarning, SecurityWarning

from skillyard.common.logs import configure_logging
from skillyard.common.settings import Settings
from skillyard.messaging.broker import TASK, celery_app, lanes_of
from skillyard.store.schema import require_current_schema
from skillyard_worker.pool import SupervisorThread
from skillyard_worker.preflight import require_sandbox
from skillyard_worker.supervisor import supervising

log = structlog.get_logger()


def run_worker(settings: Settings, concurrency: int, queues: list[str]) -> None:
    require_sandbox(settings)
    configure_logging(settings)
    require_current_schema(settings.address("database_url"))
    # Never the name of an earlier process, even in a container: claims are told apart by it.
    name = f"worker-{os.getpid()}-{secrets.token_hex(2)}@{socket.gethostname()}"
    app = celery_app(settings.address("broker_url"))

    @app.task(name=TASK, send_events=False)  # type: ignore[untyped-decorator]
    def run() -> None:
        """Only a name for Celery to accept. The pool gives the task's id, which is its call's, to the supervisor."""

    signals.setup_logging.connect(lambda **_: None, weak=False)
    signals.worker_ready.connect(lambda **_: log.info("worker_ready", name=name, queues=queues), weak=False)
    # Neither applies: runners give up root's privileges, and Postgres, not Celery, sees to duplicates.
    warnings.simplefilter("ignore", SecurityWarning)
    warnings.simplefilter("ignore", CPendingDeprecationWarning)
    with SupervisorThread(supervising(settings, name, concurrency, queues)) as thread:
        gc.freeze()
        worker = app.Worker(
            hostname=name,
            pool_cls=thread.pool_class(),
            concurrency=concurrency,
            queues=[lane for queue in queues for lane in lanes_of(queue)],
            without_gossip=True,
            without_mingle=True,
            redirect_stdouts=False,
            quiet=True,
        )
        worker.start()
    raise SystemExit(worker.exitcode)

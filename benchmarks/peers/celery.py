"""Bare Celery with a Redis result backend: no record, no events, no validation, no isolation."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery import Celery
from celery.signals import worker_ready

from benchmarks.peers import IN_FLIGHT, READY, Calls, Place, Worker

TIMEOUT_SECONDS = 60
CONFIGURATIONS = {
    "threads pool": ["--pool=threads", f"--concurrency={IN_FLIGHT}"],
    "prefork pool": ["--pool=prefork", f"--concurrency={max(2, os.cpu_count() or 2)}"],
    "solo pool": ["--pool=solo", f"--prefetch-multiplier={IN_FLIGHT}"],
}


def make_app(url: str) -> Any:
    app = Celery(broker=url, backend=url)
    app.conf.broker_pool_limit = IN_FLIGHT

    def noop(n: int) -> int:
        return n

    def parent(n: int) -> int:
        for _ in range(3):
            n = app.tasks["noop"].delay(n).get(disable_sync_subtasks=False)
        return n

    for task in (noop, parent):
        app.task(task, name=task.__name__, shared=False)
    return app


@contextmanager
def running(place: Place, configuration: str) -> Iterator[Calls]:
    command = [__name__, *CONFIGURATIONS[configuration]]
    url = place.servers.create_broker()
    with Worker(place, command, {"BENCH_BROKER_URL": url}), make_app(url) as app:
        noop, parent = app.tasks["noop"], app.tasks["parent"]
        yield Calls(
            single=lambda n: noop.delay(n).get(TIMEOUT_SECONDS),
            # A parent would wait for ever on the solo pool's only slot.
            chain=None if configuration == "solo pool" else lambda n: parent.delay(n).get(TIMEOUT_SECONDS),
        )


if __name__ == "__main__":
    worker_ready.connect(lambda **_: print(READY, file=sys.__stdout__), weak=False)
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    make_app(os.environ["BENCH_BROKER_URL"]).worker_main(["worker", *alone, *sys.argv[1:]])

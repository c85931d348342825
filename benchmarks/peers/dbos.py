"""DBOS, queued to a separate worker. A chain's children are steps, its cheapest recorded unit."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from anyio.from_thread import start_blocking_portal
from dbos import DBOS, DBOSClient, EnqueueOptions, WorkflowHandle, WorkflowHandleAsync

from benchmarks.peers import IN_FLIGHT, READY, Calls, Place, Worker

# The worker polls for work and the client for results, by default every second.
# The asyncio client polls for all its results in one query, which can win on throughput.
CONFIGURATIONS = {
    **{f"polling at {ms} ms": (ms / 1000, False) for ms in (2, 1, 5, 20)},
    **{f"polling at {ms} ms, asyncio": (ms / 1000, True) for ms in (1, 2, 5, 20)},
}


@contextmanager
def running(place: Place, configuration: str) -> Iterator[Calls]:
    interval, on_asyncio = CONFIGURATIONS[configuration]
    url = place.servers.create_database(migrated=False)
    env = {"BENCH_DATABASE_URL": url, "BENCH_POLLING_SECONDS": str(interval)}
    with Worker(place, [__name__], env), ExitStack() as cleanup:
        client = DBOSClient(system_database_url=url, system_database_pool_size=IN_FLIGHT)
        cleanup.callback(client.destroy)
        loop = cleanup.enter_context(start_blocking_portal())

        def block(options: EnqueueOptions, n: int) -> int:
            handle: WorkflowHandle[int] = client.enqueue(options, n)
            return handle.get_result(polling_interval_sec=interval)

        async def wait(options: EnqueueOptions, n: int) -> int:
            handle: WorkflowHandleAsync[int] = await client.enqueue_async(options, n)
            return await handle.get_result(polling_interval_sec=interval)

        def call(workflow: str, n: int) -> int:
            options: EnqueueOptions = {"queue_name": "bench", "workflow_name": workflow}
            return loop.call(wait, options, n) if on_asyncio else block(options, n)

        yield Calls(single=partial(call, "noop"), chain=partial(call, "parent"))


def work() -> None:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": os.environ["BENCH_DATABASE_URL"],
            "sys_db_pool_size": IN_FLIGHT,
            "log_level": "WARNING",
        }
    )

    @DBOS.workflow(name="noop")
    def noop(n: int) -> int:
        return n

    @DBOS.step()
    def child(n: int) -> int:
        return n

    @DBOS.workflow(name="parent")
    def parent(n: int) -> int:
        return child(child(child(n)))

    DBOS.launch()
    DBOS.register_queue("bench", polling_interval_sec=float(os.environ["BENCH_POLLING_SECONDS"]))
    print(READY)
    signal.pause()


if __name__ == "__main__":
    work()

"""The queries that run many times a second read only open calls, whatever the statistics say of the table."""

import pytest

from skillyard.sdk.statuses import Status
from skillyard.store import limits, overdue
from support.history import add_calls, in_database

HISTORY = 1000
ROWS_READ = "SELECT seq_tup_read + idx_tup_fetch AS rows FROM pg_stat_xact_user_tables WHERE relid = 'calls'::regclass"
SLEEP = "UPDATE calls SET status = 'waiting', result = NULL, finished_at = NULL, run_at = now()"
END = "UPDATE calls SET status = 'succeeded', result = '1', finished_at = now(), run_at = NULL"


@pytest.mark.parametrize("analyzed", ["never", "while a third were due"])
def test_looking_for_work_and_counting_a_backlog_read_no_history(make_cluster, analyzed):
    cluster = make_cluster()
    if analyzed != "never":
        add_calls(cluster, "old", HISTORY // 2)
        cluster.sql(SLEEP)
        add_calls(cluster, "old", HISTORY)
        cluster.sql(f"ANALYZE calls; {END} WHERE finished_at IS NULL")

    async def look(queries):
        return await overdue.kinds_of_work(queries), await limits.backlog(queries, "admin", Status.QUEUED)

    async def rows_read(database):
        async with database.transaction() as transaction:
            for _ in range(10):  # From now on, Postgres keeps one plan for each.
                await look(transaction)
            add_calls(cluster, "old", HISTORY)
            before = await transaction.fetch_one(ROWS_READ)
            assert await look(transaction) == (set(), {})
            return (await transaction.fetch_one(ROWS_READ))["rows"] - before["rows"]

    assert in_database(cluster, rows_read) == 0

"""One pipelined connection to Postgres, for the few statements that every call makes.

Each statement is prepared once. Those that arrive while a batch is in flight form the next batch and share a
commit, so the busier a process is, the less each costs. A statement with a long value, or one in a batch that
fails or waits for a lock, is run on the pool instead, where it delays no other. So is every
statement if this connection could only be made through a pooler, since it relies on a session of its own.

`benchmarks/pipeline.py` measures this against psycopg's own pool and pipeline mode.
"""

import asyncio
import itertools
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Self

import psycopg
import structlog
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from skillyard.errors import Unavailable
from skillyard.store.database import STATEMENT_SECONDS, Database, Parameters, Queries, Row, time_limit
from skillyard.store.statements import Statement, bind

MAX_BATCH = 64
MAX_VALUE_LENGTH = 32 * 1024
# Plans are discarded this often, since one made for a small table may not suit it once it has grown.
STATEMENTS_PER_PLAN = 2000

# Planned once, and by index even if the tables were nearly empty at the time.
_SETTINGS = "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET lock_timeout = '20ms'"
_PLACEHOLDER = re.compile(r"%\((\w+)\)s")
_SUCCESSES = (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK)
_STALE = (b"25006", b"0A000")  # read-only, and a prepared statement whose columns have changed
_INTERVAL = psycopg.postgres.types["interval"].oid

log = structlog.get_logger()


class _UsePool(Exception):
    """The statement did not take effect on the pipeline, and is to be run on the pool."""


@dataclass(eq=False)
class _Prepared:
    name: bytes
    text: bytes
    parameters: list[str]
    values: psycopg.abc.Transformer
    types: list[int]  # 0 leaves one for Postgres to infer
    is_prepared: bool = False
    columns: list[str] = field(default_factory=list)

    def rows(self, result: PGresult) -> list[Row]:
        self.values.set_pgresult(result, set_loaders=not self.columns)
        if not self.columns:  # Python matches interned names to keyword parameters many times faster.
            self.columns = [sys.intern((result.fname(i) or b"").decode()) for i in range(result.nfields)]
        rows = self.values.load_rows(0, result.ntuples, tuple)
        return [dict(zip(self.columns, row, strict=True)) for row in rows]


class _Execution(NamedTuple):
    statement: _Prepared
    values: Any
    rows: asyncio.Future[list[Row]]


class PipelinedConnection(Queries):
    """Like `Database`, for statements whose parameters' types Postgres can infer."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._pipeline: _Pipeline | None = None
        self._opening: asyncio.Task[None] | None = None
        self._is_pooled = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._opening:
            self._opening.cancel()
        if self._pipeline:
            self._pipeline.close()

    async def fetch(self, sql: Statement, parameters: Parameters = None) -> list[Row]:
        if self._pipeline and self._pipeline.is_open:
            with suppress(_UsePool):
                text, values = bind(sql, parameters)
                return await self._pipeline.enqueue(text, values or {})
        elif not self._is_pooled and (self._opening is None or self._opening.done()):
            self._opening = asyncio.create_task(self._open())
        return await self._database.fetch(sql, parameters)

    async def _open(self) -> None:
        with suppress(psycopg.OperationalError):
            connection = await self._database.connect()
            if connection.is_pooled:
                self._is_pooled = True
                await connection.close()
                return
            with time_limit(connection, STATEMENT_SECONDS):
                await connection.execute(_SETTINGS)
            self._pipeline = _Pipeline(connection)


class _Pipeline:
    """One connection in pipeline mode, with at most one batch under way. A batch is one transaction."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection, self._libpq = connection, connection.pgconn
        self._loop, self._socket = asyncio.get_running_loop(), connection.fileno()
        self._statements: dict[str, _Prepared] = {}
        self._queued: list[_Execution] = []
        self._sent: list[_Execution] = []
        self._expected: list[_Prepared | None] = []  # for each result: what it prepares, if anything
        self._results: list[PGresult] = []
        self._timeout: asyncio.TimerHandle | None = None
        self._count = itertools.count(1)
        self.is_open = True
        self._libpq.enter_pipeline_mode()
        self._loop.add_reader(self._socket, self._guarded, self._receive)

    def enqueue(self, sql: str, parameters: Any) -> asyncio.Future[list[Row]]:
        statement = self._statements.get(sql) or self._declare(sql, parameters)
        given = [parameters[name] for name in statement.parameters]
        if max([len(value) for value in given if type(value) is str], default=0) > MAX_VALUE_LENGTH:
            raise _UsePool
        values = statement.values.dump_sequence(given, [PyFormat.TEXT] * len(given))
        if not self._queued and not self._sent:
            self._loop.call_soon(self._guarded, self._send)
        if next(self._count) % STATEMENTS_PER_PLAN == 0:
            self.enqueue("DISCARD PLANS", {}).cancel()
        self._queued.append(execution := _Execution(statement, values, self._loop.create_future()))
        return execution.rows

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._libpq.finish()
        _fail(self._queued, _UsePool())
        lost = Unavailable("Postgres is not answering (the connection was lost). Try again shortly.")
        _fail(self._sent, lost)

    def _declare(self, sql: str, parameters: Any) -> _Prepared:
        names = list(dict.fromkeys(map(sys.intern, _PLACEHOLDER.findall(sql))))
        text = sql % {name: f"${number}" for number, name in enumerate(names, 1)}
        name = f"pipeline_{len(self._statements)}"
        # In `now() - $1`, Postgres would infer a time.
        types = [_INTERVAL if isinstance(parameters[each], timedelta) else 0 for each in names]
        values = Transformer(self._connection)
        self._statements[sql] = _Prepared(name.encode(), text.encode(), names, values, types)
        return self._statements[sql]

    def _guarded(self, step: Any) -> None:
        try:
            if self.is_open:
                step()
        except psycopg.OperationalError:
            self.close()
        except Exception:
            # The connection's state is unknown now, and its statements would wait for ever.
            log.exception("pipeline_failed")
            self.close()

    def _send(self) -> None:
        if self._sent or not self._queued:
            return
        self._sent, self._queued = self._queued[:MAX_BATCH], self._queued[MAX_BATCH:]
        for statement, values, _ in self._sent:
            if not statement.is_prepared and statement not in self._expected:
                self._libpq.send_prepare(statement.name, statement.text, statement.types)
                self._expected.append(statement)
            self._libpq.send_query_prepared(statement.name, values)
            self._expected.append(None)
        self._libpq.pipeline_sync()
        self._timeout = self._loop.call_later(STATEMENT_SECONDS, self.close)
        if self._libpq.flush():
            self._loop.add_writer(self._socket, self._guarded, self._flush)

    def _flush(self) -> None:
        if not self._libpq.flush():
            self._loop.remove_writer(self._socket)

    def _receive(self) -> None:
        self._libpq.consume_input()
        while self._sent and not self._libpq.is_busy():
            result = self._libpq.get_result()
            if self._libpq.status == psycopg.pq.ConnStatus.BAD:
                raise psycopg.OperationalError
            if result and result.status == ExecStatus.PIPELINE_SYNC:
                self._finish_batch()
            elif result:
                self._results.append(result)

    def _finish_batch(self) -> None:
        """Gives each statement its rows. Only at the batch's end is it known whether they were committed."""
        assert self._timeout
        self._timeout.cancel()
        batch, expected, results = self._sent, self._expected, self._results
        for prepared, result in zip(expected, results, strict=False):
            if prepared:
                prepared.is_prepared = result.status in _SUCCESSES
        if all(result.status in _SUCCESSES for result in results):
            answers = (result for prepared, result in zip(expected, results, strict=True) if not prepared)
            for execution, result in zip(batch, answers, strict=True):
                if not execution.rows.done():
                    try:
                        execution.rows.set_result(execution.statement.rows(result))
                    except Exception as error:  # It was committed, so it must not be redone.
                        execution.rows.set_exception(error)
        else:
            _fail(batch, _UsePool())
            if any(result.error_field(DiagnosticField.SQLSTATE) in _STALE for result in results):
                self.close()  # It would stay so after the failover or the migration.
        self._sent, self._expected, self._results = [], [], []
        self._guarded(self._send)


def _fail(batch: list[_Execution], error: Exception) -> None:
    for execution in batch:
        if not execution.rows.done():
            execution.rows.set_exception(error)

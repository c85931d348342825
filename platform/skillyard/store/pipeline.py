"""A lane to Postgres for the few statements that every call makes.

They go down one connection, prepared once. Those that arrive while others are under way are sent together and
share a commit, so the busier a process is, the less each statement costs. Anything out of the ordinary, be it a
long value, a wait for a lock or an error, is handed to the pool, where it holds up nobody else.
"""

import asyncio
import itertools
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import psycopg
import structlog
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from skillyard.errors import Unavailable
from skillyard.store.database import STATEMENT_SECONDS, Database, Parameters, Row
from skillyard.store.statements import Statement, bind

MAX_BATCH = 64
MAX_VALUE_LENGTH = 32 * 1024
# A plan made for a small table may not suit it once it has grown.
ORDERS_A_PLAN = 2000

# Planned once, and by index even if the tables were nearly empty at the time.
_SETTINGS = "SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET lock_timeout = '20ms'"
_PLACEHOLDER = re.compile(r"%\((\w+)\)s")
_SUCCESSES = (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK)
_READ_ONLY = b"25006"

log = structlog.get_logger()


class _Redo(Exception):
    """The statement did not take effect here."""


@dataclass(eq=False)
class _Statement:
    name: bytes
    text: bytes
    parameters: list[str]
    values: psycopg.abc.Transformer
    is_prepared: bool = False
    columns: list[str] = field(default_factory=list)

    def rows(self, result: PGresult) -> list[Row]:
        self.values.set_pgresult(result, set_loaders=not self.columns)
        self.columns = self.columns or [(result.fname(i) or b"").decode() for i in range(result.nfields)]
        return [
            dict(zip(self.columns, row, strict=True))
            for row in self.values.load_rows(0, result.ntuples, tuple)
        ]


class _Order(NamedTuple):
    statement: _Statement
    values: Any
    rows: asyncio.Future[list[Row]]


class PipelinedConnection:
    """Like `Database`, for statements whose parameters' types Postgres can infer."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._line: _Line | None = None
        self._opening: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._opening:
            self._opening.cancel()
        if self._line:
            self._line.close()

    async def fetch(self, sql: Statement, parameters: Parameters = None) -> list[Row]:
        if self._line and self._line.is_open:
            with suppress(_Redo):
                text, values = bind(sql, parameters)
                return await self._line.order(text, values or {})
        elif self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._open())
        return await self._database.fetch(sql, parameters)

    async def fetch_one(self, sql: Statement, parameters: Parameters = None) -> Row | None:
        return next(iter(await self.fetch(sql, parameters)), None)

    async def _open(self) -> None:
        with suppress(psycopg.OperationalError):
            connection = await self._database.connect()
            await connection.execute(_SETTINGS)
            self._line = _Line(connection)


class _Line:
    """One connection in pipeline mode, with at most one batch under way. A batch is one transaction."""

    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection, self._wire = connection, connection.pgconn
        self._loop, self._socket = asyncio.get_running_loop(), connection.fileno()
        self._statements: dict[str, _Statement] = {}
        self._next: list[_Order] = []
        self._sent: list[_Order] = []
        self._expected: list[_Statement | None] = []  # for each result: what it prepares, if anything
        self._results: list[PGresult] = []
        self._alarm: asyncio.TimerHandle | None = None
        self._orders = itertools.count(1)
        self.is_open = True
        self._wire.enter_pipeline_mode()
        self._loop.add_reader(self._socket, self._guarded, self._receive)

    def order(self, sql: str, parameters: Any) -> asyncio.Future[list[Row]]:
        statement = self._statements.get(sql) or self._declare(sql)
        given = [parameters[name] for name in statement.parameters]
        if any(type(value) is str and len(value) > MAX_VALUE_LENGTH for value in given):
            raise _Redo
        values = statement.values.dump_sequence(given, [PyFormat.TEXT] * len(given))
        if not self._next and not self._sent:
            self._loop.call_soon(self._guarded, self._send)
        if next(self._orders) % ORDERS_A_PLAN == 0:
            self.order("DISCARD PLANS", {}).cancel()
        self._next.append(order := _Order(statement, values, self._loop.create_future()))
        return order.rows

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._wire.finish()
        _fail(self._next, _Redo())
        _fail(
            self._sent, Unavailable("Postgres is not answering (the connection was lost). Try again shortly.")
        )

    def _declare(self, sql: str) -> _Statement:
        names = list(dict.fromkeys(_PLACEHOLDER.findall(sql)))
        text = sql % {name: f"${number}" for number, name in enumerate(names, 1)}
        name = f"pipeline_{len(self._statements)}"
        self._statements[sql] = _Statement(name.encode(), text.encode(), names, Transformer(self._connection))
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
        if self._sent or not self._next:
            return
        self._sent, self._next = self._next[:MAX_BATCH], self._next[MAX_BATCH:]
        for statement, values, _ in self._sent:
            if not statement.is_prepared and statement not in self._expected:
                self._wire.send_prepare(statement.name, statement.text)
                self._expected.append(statement)
            self._wire.send_query_prepared(statement.name, values)
            self._expected.append(None)
        self._wire.pipeline_sync()
        self._alarm = self._loop.call_later(STATEMENT_SECONDS, self.close)
        if self._wire.flush():
            self._loop.add_writer(self._socket, self._guarded, self._flush)

    def _flush(self) -> None:
        if not self._wire.flush():
            self._loop.remove_writer(self._socket)

    def _receive(self) -> None:
        self._wire.consume_input()
        while self._sent and not self._wire.is_busy():
            result = self._wire.get_result()
            if self._wire.status == psycopg.pq.ConnStatus.BAD:
                raise psycopg.OperationalError
            if result and result.status == ExecStatus.PIPELINE_SYNC:
                self._answer()
            elif result:
                self._results.append(result)

    def _answer(self) -> None:
        """Only now is it known whether the batch was committed."""
        assert self._alarm
        self._alarm.cancel()
        orders, expected, results = self._sent, self._expected, self._results
        for prepared, result in zip(expected, results, strict=False):
            if prepared:
                prepared.is_prepared = result.status in _SUCCESSES
        if all(result.status in _SUCCESSES for result in results):
            answers = (result for prepared, result in zip(expected, results, strict=True) if not prepared)
            for order, result in zip(orders, answers, strict=True):
                if not order.rows.done():
                    try:
                        order.rows.set_result(order.statement.rows(result))
                    except Exception as error:  # It was committed, so it must not be redone.
                        order.rows.set_exception(error)
        else:
            _fail(orders, _Redo())
            if any(result.error_field(DiagnosticField.SQLSTATE) == _READ_ONLY for result in results):
                self.close()  # as the pool does
        self._sent, self._expected, self._results = [], [], []
        self._guarded(self._send)


def _fail(orders: list[_Order], error: Exception) -> None:
    for order in orders:
        if not order.rows.done():
            order.rows.set_exception(error)

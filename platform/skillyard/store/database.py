"""One pool of Postgres connections a process, held only for the length of a statement or a transaction."""

import asyncio
import select
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol, Self, TypeVar

import psycopg
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from skillyard.errors import Unavailable

T = TypeVar("T")
Row = dict[str, Any]
Parameters = Mapping[str, Any] | None
Connection = psycopg.AsyncConnection[Row]

CONNECT_SECONDS = 3
STATEMENT_SECONDS = 10
TRANSACTION_SECONDS = 60


class Queries(Protocol):
    """The database itself, where each statement commits alone, or a transaction on it."""

    async def fetch(self, sql: str, parameters: Parameters = None) -> list[Row]: ...

    async def fetch_one(self, sql: str, parameters: Parameters = None) -> Row | None: ...


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    async def fetch(self, sql: str, parameters: Parameters = None) -> list[Row]:
        cursor = await self.connection.execute(sql, parameters)
        return await cursor.fetchall() if cursor.rownumber is not None else []

    async def fetch_one(self, sql: str, parameters: Parameters = None) -> Row | None:
        return next(iter(await self.fetch(sql, parameters)), None)


class Database:
    """Raises `Unavailable` promptly while Postgres is away, and reconnects by itself."""

    def __init__(self, url: str, *, connections: int = 10) -> None:
        self._url = url
        self._pool: AsyncConnectionPool[Connection] = AsyncConnectionPool(
            url,
            kwargs={**_CONNECTION_OPTIONS, "row_factory": dict_row, "prepare_threshold": 1},
            min_size=1,
            max_size=connections,
            timeout=CONNECT_SECONDS,
            # Give up early: the next caller then connects at once, not after a long back-off.
            reconnect_timeout=0.5,
            open=False,
        )

    async def __aenter__(self) -> Self:
        await self._pool.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close(timeout=1)

    async def fetch(self, sql: str, parameters: Parameters = None) -> list[Row]:
        async with self._borrow(STATEMENT_SECONDS) as connection:
            return await Transaction(connection).fetch(sql, parameters)

    async def fetch_one(self, sql: str, parameters: Parameters = None) -> Row | None:
        return next(iter(await self.fetch(sql, parameters)), None)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        async with self._borrow(TRANSACTION_SECONDS) as connection, connection.transaction():
            yield Transaction(connection)

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        """A connection outside the pool, for LISTEN."""
        return await psycopg.AsyncConnection.connect(self._url, **_CONNECTION_OPTIONS)

    @asynccontextmanager
    async def _borrow(self, seconds: float) -> AsyncIterator[Connection]:
        try:
            connection = await self._pool.getconn()
            while _was_dropped(connection):
                await connection.close()
                await self._pool.putconn(connection)
                connection = await self._pool.getconn()
            # A frozen server would not answer a cancel request either.
            alarm = asyncio.get_running_loop().call_later(seconds, _hang_up, connection)
            try:
                yield connection
            finally:
                alarm.cancel()
                await self._pool.putconn(connection)
        except _PASSING_FAULTS as error:
            cause = str(error).partition("\n")[0]
            raise Unavailable(f"Postgres is not answering ({cause}). Try again shortly.") from error


_PASSING_FAULTS = (psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout)

_CONNECTION_OPTIONS: dict[str, Any] = {
    "autocommit": True,
    "client_encoding": "utf8",
    "connect_timeout": CONNECT_SECONDS,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    # A frozen process must not keep its row locks, which would stop others from recovering its calls.
    # Compiling a query over the statistics would take longer than running it.
    "options": "-c search_path=skillyard -c timezone=UTC -c idle_in_transaction_session_timeout=5s -c jit=off",
}


async def until_available(operation: Callable[[], Awaitable[T]]) -> T:
    """Repeat an operation that is safe to repeat for as long as Postgres is away."""
    while True:
        try:
            return await operation()
        except Unavailable:
            await asyncio.sleep(0.25)


def _was_dropped(connection: Connection) -> bool:
    """An idle connection has something to read only when the server has said goodbye."""
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(0))


def _hang_up(connection: Connection) -> None:
    with (
        suppress(OSError, psycopg.Error),
        socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)
